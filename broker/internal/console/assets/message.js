// Shows messages, which may hold anything at all.

import { h } from './dom.js';
import { bytes, count, moment, plural, range } from './format.js';
import { gapReasons } from './partition.js';
import { badge, quiet } from './widgets.js';

// These are invisible, or change how the text around them looks.
const unseen = /[\p{Cc}\p{Bidi_Control}\u200b\u2028\u2029\ufeff]/gu;
const previewLength = 200;

export function visible(text, keep = '') {
  const escape = (c) => ({ '\n': '\\n', '\r': '\\r', '\t': '\\t' })[c] ?? `\\u${c.charCodeAt(0).toString(16).padStart(4, '0')}`;
  return text.replace(unseen, (c) => keep.includes(c) ? c : escape(c));
}

const textOf = (content, keep) => content.binary ? content.text.replace(/..(?!$)/g, '$& ') : visible(content.text, keep);

export function preview(content) {
  if (!content?.bytes) return h('em.quiet', {}, content ? 'empty' : 'null');
  const text = textOf(content), cut = text.length > previewLength || content.shown < content.bytes;
  return [content.binary && [badge('plain', 'hex'), ' '], h('code.content', {}, text.slice(0, previewLength), cut && '…')];
}

function whole(title, content) {
  if (!content?.bytes) return h('h3', {}, title, content ? ': empty' : ': null');
  const cut = content.shown < content.bytes;
  return [
    h('h3', {}, title, content.binary && ', in hex', cut && `: the first ${count(content.shown)} of ${plural(content.bytes, 'byte')}`),
    h('pre.content', {}, textOf(content, '\n\t')),
  ];
}

function messageRow(m, command) {
  return h('tr', { 'data-key': m.offset },
    h('td.number', {}, m.offset),
    h('td.nowrap.quiet', {}, moment(m.append_time)),
    h('td.clip', {}, preview(m.key)),
    h('td', {}, h('details', {}, h('summary', {}, preview(m.value)), h('div.stack', {},
      whole('Value', m.value),
      whole('Key', m.key),
      m.headers?.map(({ key, value }) => whole(['Header ', preview(key)], value)),
      m.more_headers && h('h3', {}, `and ${plural(m.more_headers, 'more header')}`),
      h('h3', {}, `Producer's timestamp: ${moment(m.timestamp)}`),
      h('code.quiet', {}, `${command} --from ${m.offset} --count 1 --json`)))),
    h('td.number.quiet', {}, bytes(m.bytes)));
}

function breakRow(kind, tone, title, { first, next }, why) {
  return h('tr', { 'data-key': `${kind} ${first}`, class: tone },
    h('td.number', {}, badge(tone, title)), h('td', { colspan: 4 }, h('strong', {}, `Offsets ${range(first, next)}. `), why));
}

// messageTable takes rows that each hold a message, a gap, or offsets that a tail skipped.
export function messageTable(rows, command) {
  const titles = [['Offset', 'number'], ['Stored (UTC)'], ['Key'], ['Value'], ['Size', 'number']];
  return h('div.scroll', {}, h('table.messages', {},
    h('thead', {}, h('tr', {}, titles.map(([title, kind]) => h('th', { scope: 'col', class: kind }, title)))),
    h('tbody', {}, rows.map(({ message, gap, skipped }) => {
      if (gap) return breakRow('gap', 'warn', 'Gap', gap, gapReasons[gap.reason]);
      if (skipped) return breakRow('skipped', 'plain', 'Not shown', skipped, quiet('They came faster than the tail shows them.'));
      return messageRow(message, command);
    }))));
}
