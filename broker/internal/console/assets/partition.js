// One partition: its owner, its gaps, and the bookies that hold each of its ledgers.

import { linkTo, pathOf } from './address.js';
import { h } from './dom.js';
import { live, poll } from './feed.js';
import { atLeast, bytes, duration, moment, plural, range, sentence } from './format.js';
import { badges, card, empty, facts, heading, notice, pager, quiet, step, table, toneOf } from './widgets.js';

export const gapReasons = {
  EXPIRED: 'Retention or a truncation removed these messages.',
  LOST: 'Storage failed. This is an upper bound: much of the range may never have been written.',
  RESTORED: 'The metastore was restored from a backup. What was written after the backup may be in this range.',
};

export function partitionState(p) {
  const state = [
    p.error && ['bad', 'Not served'],
    !p.error && p.unwritable && ['bad', 'Takes no writes'],
    p.short_ledgers > 0 && ['warn', `${plural(p.short_ledgers, 'ledger')} short of replicas`],
    p.gaps > 0 && ['warn', plural(p.gaps, 'gap')],
    p.removed && ['plain', 'Removed by a resize'],
  ].filter(Boolean);
  return state.length > 0 ? state : [['good', 'Healthy']];
}

export const heldUp = ({ id, first, age_ms: age, timeout_ms: timeout }) =>
  `Readers wait at offset ${first} for a transaction of ${id}. ` +
  `It has been open for ${duration(age)}, and times out at ${duration(timeout)}.`;

export const owner = (p) => p.owner ? h('code', {}, p.owner) : quiet('None');

export function copies(list = []) {
  return list.length === 0 ? quiet('None') : h('div.badges', {}, list.map(({ address, fault }) =>
    h('code.chip', { class: fault && (fault === 'partial' ? 'warn' : 'bad') }, address, fault && ` ${fault}`)));
}

function ledgerState(l) {
  return [
    l.lossy && ['bad', 'Has a gap'],
    l.short && ['warn', 'Short of replicas'],
    { OPEN: ['good', 'Open'], RECOVERING: ['warn', 'Recovering'], CLOSED: ['plain', 'Closed'] }[l.state],
  ].filter(Boolean);
}

// Only a closed ledger's extent is on record.
function ledgerTable(ledgers) {
  const filled = (cell) => ({ extent: e }) => e && e.first !== e.next ? cell(e) : quiet(e ? 'Empty' : '–');
  return table([
    ['Ledger', (l) => l.id],
    ['State', (l) => badges(ledgerState(l))],
    ['Bookies', (l) => copies(l.copies)],
    ['Offsets', filled((e) => range(e.first, e.next)), 'number'],
    ['Size', filled((e) => bytes(e.bytes)), 'number'],
    ['Last written (UTC)', filled((e) => moment(e.last_time)), 'number'],
  ], ledgers, (l) => l.id, (l) => toneOf(ledgerState(l)));
}

export function partitionPage({ parts, query, signal }) {
  const [, topic, , id] = parts;
  return [
    heading(`Partition ${id}`, [['#/topics', 'Topics'], [linkTo(['topics', topic]), topic]], step('Browse messages', linkTo([...parts, 'messages']))),
    live(poll(pathOf(parts, query), signal), signal, ({ partition: p, gaps, ledgers }) => [
      p.error && notice('bad', 'Not served', h('p', {}, sentence(p.error), ' The offsets are those last recorded.')),
      p.open_transaction && notice('plain', 'Open transaction', h('p', {}, heldUp(p.open_transaction))),
      facts({ State: badges(partitionState(p)), Owner: p.owner || 'None', Start: p.start, End: p.end, Messages: atLeast(p.messages, p.error) }),
      gaps && card('Gaps', quiet(gaps.length < p.gaps ? `The newest ${gaps.length}` : 'Newest first'), table([
        ['Offsets', (g) => h('a', { href: linkTo([...parts, 'messages'], { from: g.first }) }, range(g.first, g.next)), 'nowrap'],
        ['Why', (g) => gapReasons[g.reason]],
      ], gaps, (g) => g.first, () => 'warn')),
      card('Ledgers', quiet('Newest first'), ledgers.total > 0 ? ledgerTable(ledgers.rows) : empty('No ledgers'), pager(ledgers, 'ledger')),
    ]),
  ];
}
