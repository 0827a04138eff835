// The parts that pages are made of. A tone is good, warn, bad or plain.

import { go, here, linkTo, linkWith } from './address.js';
import { h } from './dom.js';
import { count, plural } from './format.js';

export const badge = (tone, text) => h('span.badge', { class: tone }, text);
export const quiet = (text) => h('span.quiet', {}, text);
export const link = (href, text) => h('a.name', { href }, text);
export const notice = (tone, title, ...body) => h('section.notice', { class: tone }, h('div', {}, h('h2', {}, title), body));

// A state is a list of [tone, words], worst first.
export const badges = (state) => h('div.badges', {}, state.map(([tone, words]) => badge(tone, words)));
export const toneOf = (state) => state[0][0];

// heading takes the pages above this one as [href, name].
export function heading(title, trail = [], ...actions) {
  return h('div.row.spread.heading', {},
    h('div', {}, trail.length > 0 && h('p.trail', {}, trail.map(([href, name]) => h('a', { href }, name))), h('h1', {}, title)),
    actions);
}

export function card(title, aside, ...body) {
  return h('section.card', {}, title && h('header.row.spread', {}, h('h2', {}, title), aside), body);
}

export function empty(title, hint, command) {
  return h('div.empty', {}, h('strong', {}, title), hint && quiet(hint), command && h('code', {}, command));
}

export function facts(named) {
  return h('dl.card.padded.facts', {}, Object.entries(named).map(([name, value]) => h('div', {}, h('dt', {}, name), h('dd', {}, value))));
}

// table takes columns as [title, cell of a row, class], and how to tell a row's key and tone.
export function table(columns, rows, key, tone) {
  return h('div.scroll', {}, h('table', {},
    h('thead', {}, h('tr', {}, columns.map(([title, , kind]) => h('th', { scope: 'col', class: kind }, title)))),
    h('tbody', {}, rows.map((row) => h('tr', { 'data-key': key(row), class: tone(row) },
      columns.map(([, cell, kind]) => h('td', { class: kind }, cell(row))))))));
}

// step is a link that looks like a button, and is dead without an address.
export function step(text, href) {
  return href ? h('a.button', { href, 'data-id': text }, text) : h('span.button', {}, text);
}

export function pager({ page, pages, total }, noun) {
  return pages > 1 && h('footer.row.spread', {},
    quiet(`Page ${count(page)} of ${count(pages)}, ${plural(total, noun)}`),
    h('nav.row', { 'aria-label': `Pages of ${noun}s` },
      step('First', page > 1 && linkWith({ page: '' })), step('Previous', page > 1 && linkWith({ page: page - 1 })),
      step('Next', page < pages && linkWith({ page: page + 1 })), step('Last', page < pages && linkWith({ page: pages }))));
}

// nameList shows a page of topics, groups or queues, as draw makes it. none makes what stands for an empty list.
export function nameList({ rows, next }, noun, draw, none) {
  const { after, filter, prefix } = here().query;
  const nothing = () => {
    if (next) return empty('Searching…', `Nothing matches up to ${next}.`);
    if (after) return empty(`No more ${noun}s${filter || prefix ? ' match' : ''}`);
    return filter || prefix ? empty(`No ${noun} matches`) : none();
  };
  return card(null, null, rows.length > 0 ? draw(rows) : nothing(),
    Boolean(after || next) && h('footer.row.spread', {},
      quiet(filter && next ? `Searched up to ${next}` : 'In order of name'),
      h('nav.row', { 'aria-label': `Pages of ${noun}s` },
        step('First', after && linkWith({ after: '' })), step('Next', next && linkWith({ after: next })))));
}

// nameFilters narrows such a list by text, and by how its names begin.
export function nameFilters(hint) {
  const form = filters(hint), label = 'Name begins with';
  form.prepend(h('input', { type: 'search', name: 'prefix', value: here().query.prefix, placeholder: label, 'aria-label': label, 'data-id': 'prefix' }));
  return form;
}

// filters narrows a list by text, and by the switches given as {parameter: label}.
export function filters(hint, switches = {}) {
  const { parts, query } = here();
  const apply = (event) => {
    event.preventDefault();
    go(linkTo(parts, Object.fromEntries(new FormData(form))));
  };
  const form = h('form.row.controls', { role: 'search', submit: apply },
    h('input.wide', { type: 'search', name: 'filter', value: query.filter, placeholder: hint, 'aria-label': hint, 'data-id': 'filter' }),
    h('button', { 'data-id': 'apply' }, 'Filter'),
    Object.entries(switches).map(([name, label]) =>
      h('label', {}, h('input', { type: 'checkbox', name, checked: name in query, change: apply, 'data-id': name }), label)));
  return form;
}
