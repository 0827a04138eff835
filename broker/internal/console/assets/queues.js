// The list of queues, and one queue's counts and blocked keys.

import { linkTo, pathOf } from './address.js';
import { chart, spark } from './chart.js';
import { h } from './dom.js';
import { live, poll } from './feed.js';
import { count, duration, plural, sentence } from './format.js';
import { preview, visible } from './message.js';
import { record } from './series.js';
import { badge, badges, card, empty, facts, filters, heading, link, notice, pager, quiet, table, toneOf } from './widgets.js';

// A token sees only the queues that it may consume from, so there may be others.
const noQueues = () => empty('No queues to show', 'A queue shares a topic among workers:', 'quire queue create emails --topic orders');

const unfinished = ({ ready, leased, waiting }) => Number(ready) + leased + waiting;
const recordQueue = ({ name, summary }) => record(`queue ${name}`, summary ? unfinished(summary) : null);
const age = (summary) => summary.oldest_ms > 0 ? duration(summary.oldest_ms) : quiet('–');
const topicLink = (name) => h('a', { href: linkTo(['topics', name]) }, name);

function queueState({ summary: s, error }) {
  if (!s) return [error ? ['bad', error] : ['plain', 'Open it to measure it']];
  const troubles = [
    s.note && ['bad', 'In trouble'],
    s.blocked > 0 && ['warn', `${plural(s.blocked, 'key')} blocked`],
    s.dead !== '0' && ['warn', 'Dead letters'],
    s.skipped !== '0' && ['warn', `${plural(s.skipped, 'offset')} skipped`],
  ].filter(Boolean);
  if (troubles.length > 0) return troubles;
  if (s.leased > 0) return [['good', 'Working']];
  return [unfinished(s) > 0 ? ['plain', 'Nothing leased'] : ['good', 'Caught up']];
}

function queueTable(queues) {
  const measured = (cell) => (q) => q.summary ? cell(q.summary) : quiet('–');
  return table([
    ['Queue', (q) => link(linkTo(['queues', q.name]), q.name)],
    ['State', (q) => [badges(queueState(q)), q.summary?.note && quiet(sentence(q.summary.note))]],
    ['Topic', (q) => topicLink(q.topic)],
    ['Ready', measured((s) => count(s.ready)), 'number'],
    ['Leased', measured((s) => count(s.leased)), 'number'],
    ['Waiting', measured((s) => count(s.waiting)), 'number'],
    ['Dead', measured((s) => count(s.dead)), 'number'],
    ['Oldest', measured(age), 'number'],
    ['Trend', (q) => spark(`queue ${q.name}`), 'trend'],
  ], queues, (q) => q.name, (q) => toneOf(queueState(q)));
}

export function queuesPage({ query, signal }) {
  const feed = poll(pathOf(['queues'], query), signal, ({ rows }) => rows.forEach(recordQueue));
  return [
    heading('Queues', [], filters('Queue or topic')),
    live(feed, signal, (queues) => card(null, null,
      queues.total > 0 ? queueTable(queues.rows) : query.filter ? empty('No queue matches') : noQueues(),
      pager(queues, 'queue'))),
  ];
}

const keyState = (k) => ({
  LEASED: ['plain', 'Leased'],
  RETRYING: ['warn', `Retry in ${duration(k.retry_in_ms)}`],
  DYING: ['bad', 'Being dead-lettered'],
})[k.state];

function keyTable(queue, keys) {
  const at = (k) => linkTo(['topics', queue.topic, 'partitions', k.partition, 'messages'], { from: k.offset });
  const more = queue.summary.blocked > keys.total && quiet(`The ${count(keys.total)} of ${count(queue.summary.blocked)} with most waiting`);
  return card('Blocked keys', more, keys.total === 0 ? empty('No key is blocked') : table([
    ['Key', (k) => preview(k.key), 'words'],
    ['Blocked by', (k) => h('a', { href: at(k), title: 'Browse from this partition and offset' }, `${k.partition} / ${k.offset}`), 'nowrap'],
    ['State', (k) => badge(...keyState(k))],
    ['Worker', (k) => k.worker ? h('code', {}, k.worker) : quiet(k.state === 'LEASED' ? 'Not known' : '–'), 'words'],
    ['Failed attempts', (k) => `${count(k.failures)} of ${count(queue.max_attempts)}`, 'number'],
    ['Last reason', (k) => k.reason ? h('code.content', {}, visible(k.reason)) : quiet('–'), 'words'],
    ['Behind it', (k) => count(k.waiting), 'number'],
  ], keys.rows, (k) => `${k.partition}/${k.offset}`, (k) => keyState(k)[0]), pager(keys, 'key'));
}

function queueView({ queue, coordinator, keys }) {
  const s = queue.summary;
  return [
    s.note && notice('bad', 'This queue is in trouble', h('p', {}, sentence(s.note))),
    facts({
      State: badges(queueState(queue)),
      Ready: count(s.ready),
      Leased: count(s.leased),
      Waiting: count(s.waiting),
      Dead: count(s.dead),
      Oldest: age(s),
      'Skipped offsets': count(s.skipped),
    }),
    chart(`queue ${queue.name}`, 'Not done', 'messages'),
    queue.ordered && keyTable(queue, keys),
    facts({
      Topic: topicLink(queue.topic),
      'Dead letters': topicLink(queue.dead_letter),
      Order: queue.ordered ? 'By key' : 'None',
      Lease: duration(queue.lease_ms),
      Attempts: count(queue.max_attempts),
      Backoff: `${duration(queue.backoff_ms)} to ${duration(queue.max_backoff_ms)}`,
      Coordinator: coordinator,
    }),
  ];
}

export function queuePage({ parts, query, signal }) {
  const feed = poll(pathOf(parts, query), signal, ({ queue }) => recordQueue(queue));
  return [heading(parts[1], [['#/queues', 'Queues']]), live(feed, signal, queueView)];
}
