// The message browser, which pages through one partition or tails it.

import { go, linkTo, linkWith, pathOf } from './address.js';
import { get } from './api.js';
import { h } from './dom.js';
import { Feed, live } from './feed.js';
import { range } from './format.js';
import { messageTable } from './message.js';
import { badge, card, empty, heading, quiet, step } from './widgets.js';

const pageRows = 50;
const tailRows = 200;
const newest = `-${pageRows}`;

// A time may be typed as the table shows it, and is then in UTC.
function seekable(text) {
  const [, day, minute = '00:00', second = ':00'] = text.match(/^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d)(:[\d.]+)?)?(?: UTC)?$/) ?? [];
  return day ? `${day}T${minute}${second}Z` : text;
}

// tailer returns a function that reads on, and keeps the newest rows. Where it would
// fall behind it jumps, and says so.
function tailer(read) {
  let rows = [], last;
  return async () => {
    const behind = !last || BigInt(last.end) - BigInt(last.next) > pageRows;
    let page = await read(behind ? newest : last.next).catch((failure) => {
      // The topic may have been deleted, and made again.
      if (!failure.passing) [rows, last] = [[], null];
      throw failure;
    });
    // What looked like a backlog was a gap.
    if (last && BigInt(page.first) < BigInt(last.next)) page = await read(last.next);
    const skipped = last && page.first !== last.next ? [{ skipped: { first: last.next, next: page.first } }] : [];
    rows = [...page.rows.toReversed(), ...skipped, ...rows].slice(0, tailRows);
    last = page;
    return { ...page, rows };
  };
}

function controls(topic, id, query) {
  const target = (parameters) => linkTo(['topics', topic, 'partitions', form.elements.partition.value, 'messages'], parameters);
  const seek = (event) => {
    event.preventDefault();
    go(target({ from: seekable(form.elements.from.value.trim()) }));
  };
  const jump = (text, parameters, id = text) => h('button', { type: 'button', 'data-id': id, click: () => form.reportValidity() && go(target(parameters)) }, text);
  const form = h('form.row.controls', { submit: seek },
    h('label', {}, 'Partition', h('input.narrow', { type: 'number', name: 'partition', min: 0, required: true, value: id, 'data-id': 'partition' })),
    h('label', {}, 'From', h('input.wide', { name: 'from', value: query.from, placeholder: 'Offset, or UTC time like 2026-01-31 09:00', 'data-id': 'from' })),
    h('button.primary', { 'data-id': 'seek' }, 'Seek'),
    jump('Oldest', { from: 'earliest' }),
    jump('Newest', { from: newest }),
    query.tail ? jump('Stop tailing', { from: newest }, 'Tail') : jump('Tail', { tail: 'on' }));
  return form;
}

function steps(page) {
  return h('nav.row', { 'aria-label': 'Pages of messages' },
    step('Earlier', BigInt(page.first) > BigInt(page.start) && linkWith({ from: page.previous })),
    step('Later', BigInt(page.next) < BigInt(page.end) && linkWith({ from: page.next })));
}

export function messagesPage({ parts, query, signal }) {
  const [, topic, , id] = parts;
  const read = (from) => get(pathOf(parts, { from }), signal);
  const feed = query.tail ? new Feed(tailer(read), signal, 1000) : new Feed(() => read(query.from ?? newest), signal);
  const nothing = (page) => {
    if (page.start === page.end) return empty('This partition holds no messages', 'To write one:', `echo hello | quire produce ${topic} --partition ${id}`);
    if (page.first === page.end) return empty('Nothing has been written from there on');
    return empty('Nothing could be read just now', 'Your token may have used up its rate.');
  };
  return [
    heading('Messages', [['#/topics', 'Topics'], [linkTo(['topics', topic]), topic], [linkTo(parts.slice(0, -1)), `Partition ${id}`]]),
    controls(topic, id, query),
    live(feed, signal, (page) => card(null, null,
      h('header.row.spread', {},
        quiet(page.start === page.end ? `The next offset is ${page.end}` : `The partition holds offsets ${range(page.start, page.end)}`),
        query.tail ? badge('good', 'Tailing, newest first') : steps(page)),
      page.rows.length > 0 ? messageTable(page.rows, `quire consume ${topic} --partition ${id}`) : nothing(page),
      !query.tail && page.rows.length > pageRows / 2 && h('footer.row.end', {}, steps(page)))),
  ];
}
