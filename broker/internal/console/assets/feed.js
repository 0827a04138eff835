// Keeps parts of a page up to date.

import { linkWith, pathOf } from './address.js';
import { Failure, get } from './api.js';
import { h, update } from './dom.js';
import { clock, sentence } from './format.js';
import { notice } from './widgets.js';

// A Feed calls read until its signal aborts, and tells its watchers of each outcome.
export class Feed extends EventTarget {
  // With no interval, it stops at the first answer.
  constructor(read, signal, interval) {
    super();
    this.#run(read, signal, interval);
  }

  async #run(read, signal, interval) {
    while (!signal.aborted) {
      const began = Date.now();
      try {
        Object.assign(this, { data: await read(), at: Date.now(), failure: null });
      } catch (failure) {
        if (!(failure instanceof Failure)) throw failure;
        Object.assign(this, { data: failure.passing ? this.data : null, failure });
      }
      if (signal.aborted) return;
      this.dispatchEvent(new Event('change'));
      if (this.failure ? this.failure.status === 403 : !interval) return;
      // A cluster that is slow to answer is asked less often, and a hidden tab asks nothing.
      await new Promise((wake) => setTimeout(wake, Math.max(interval ?? 2000, Date.now() - began)));
      if (document.hidden) await new Promise((wake) => document.addEventListener('visibilitychange', wake, { once: true, signal }));
    }
  }

  watch(signal, watcher) {
    this.addEventListener('change', watcher, { signal });
    watcher();
  }
}

// poll feeds the answers at a path, each of which note sees first.
export function poll(path, signal, note) {
  return new Feed(async () => {
    const data = await get(path, signal);
    note?.(data);
    return data;
  }, signal, 2000);
}

// pollNames feeds a page of topics, groups or queues, each of whose rows note sees first. A broker searches
// only so many names at a time. While none matches, the address moves on, so that no refresh searches them again.
export function pollNames({ parts, query, signal }, note) {
  return poll(pathOf(parts, query), signal, ({ rows, next }) => {
    rows.forEach(note);
    if (rows.length === 0 && next && !signal.aborted) location.replace(linkWith({ after: next }));
  });
}

// live returns an element that shows a feed. When the feed fails, the last answer stays, greyed.
export function live(feed, signal, render, explain = explainFailure) {
  const element = h('div.stack', {});
  feed.watch(signal, () => update(element,
    feed.failure && explain(feed.failure, feed.data && feed.at),
    feed.data && h('div.stack', { 'data-key': 'data', class: feed.failure && 'stale' }, render(feed.data)),
    !feed.failure && !feed.data && h('p.card.loading', {}, 'Loading…')));
  return element;
}

// listing is a further view of a feed, whose failures are explained above it. Its
// controls stay out of the part that is refreshed.
export function listing(feed, signal, title, controls, render) {
  const element = h('section.stack', {}, h('div.row.spread', {}, h('h2', {}, title), controls), live(feed, signal, render, () => null));
  feed.watch(signal, () => { element.hidden = Boolean(feed.failure && !feed.data); });
  return element;
}

export function explainFailure(failure, answeredAt) {
  const title = { 400: 'That cannot be shown', 403: 'Your token does not allow this', 404: 'Not found' }[failure.status]
    ?? (failure.status === 0 ? 'No answer' : 'The cluster cannot answer now');
  return notice(failure.passing ? 'bad' : 'plain', title, h('p', { role: 'alert' }, sentence(failure.message),
    failure.passing && ' Trying again.', answeredAt && ` What follows is from ${clock(answeredAt)}.`));
}
