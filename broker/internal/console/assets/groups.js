// The list of groups, and one group's lag in each partition.

import { linkTo, pathOf } from './address.js';
import { chart, spark } from './chart.js';
import { h } from './dom.js';
import { listing, live, poll, pollNames } from './feed.js';
import { atLeast, count, duration, plural } from './format.js';
import { recordLag } from './series.js';
import { badges, card, empty, facts, filters, heading, link, nameFilters, nameList, pager, quiet, table, toneOf } from './widgets.js';

export const noGroups = () => empty('No groups to show', 'There are none, or none that you may see. A group appears when its first consumer joins:', 'quire consume orders --group billing');

function groupState({ summary, error, members }) {
  if (!summary) return [error ? ['bad', error] : ['plain', 'Open it to measure it']];
  if (summary.unknown > 0) return [['bad', `${plural(summary.unknown, 'partition')} not served`]];
  if (members === 0) return [[summary.stalled > 0 ? 'warn' : 'plain', 'No members']];
  if (summary.stalled > 0) return [['warn', `${plural(summary.stalled, 'partition')} stalled or missing messages`]];
  return [['good', summary.lag === '0' ? 'Caught up' : 'Reading']];
}

const lag = (summary) => atLeast(summary.lag, summary.unknown > 0);
const age = ({ lag = 0, lag_ms: ms } = {}) => BigInt(lag) > 0n ? duration(ms) : quiet('–');

function topicsOf({ topics = [], more_topics: more }) {
  return [topics.map((name, i) => [i > 0 && ', ', h('a', { href: linkTo(['topics', name]) }, name)]), more > 0 && ` and ${more} more`];
}

export function groupTable(groups) {
  return table([
    ['Group', (g) => link(linkTo(['groups', g.name]), g.name)],
    ['State', (g) => badges(groupState(g))],
    ['Topics', topicsOf],
    ['Members', (g) => count(g.members), 'number'],
    ['Oldest unread', (g) => age(g.summary), 'number'],
    ['Lag', (g) => g.summary ? lag(g.summary) : quiet('–'), 'number'],
    ['Trend', (g) => spark(`group ${g.name}`), 'trend'],
  ], groups, (g) => g.name, (g) => toneOf(groupState(g)));
}

export function groupsPage(page) {
  return [
    heading('Groups', [], nameFilters('Group or topic')),
    live(pollNames(page, recordLag), page.signal, (groups) => nameList(groups, 'group', groupTable, noGroups)),
  ];
}

function cursorTable({ partitions }) {
  const at = (p, ...rest) => ['topics', p.topic, 'partitions', p.partition, ...rest];
  const known = (p) => p.lag !== '-1';
  return card(null, null, partitions.total === 0 ? empty('No partition matches') : table([
    ['Partition', (p) => link(linkTo(at(p)), `${p.topic} / ${p.partition}`)],
    ['Member', (p) => p.member ? h('code', {}, p.member) : quiet('None')],
    ['Committed', (p) => p.committed === '-1' ? quiet('Never')
      : h('a', { href: linkTo(at(p, 'messages'), { from: p.committed }), title: 'Browse from here' }, p.committed), 'number'],
    ['End', (p) => p.end, 'number'],
    ['Lag', (p) => known(p) ? count(p.lag) : quiet('Not known'), 'number'],
    ['Oldest unread', age, 'number'],
    ['Note', (p) => p.note],
  ], partitions.rows, (p) => `${p.topic}/${p.partition}`, (p) => known(p) ? p.note && 'warn' : 'bad'), pager(partitions, 'partition'));
}

export function groupPage({ parts, query, signal }) {
  const feed = poll(pathOf(parts, query), signal, ({ group }) => recordLag(group));
  return [
    heading(parts[1], [['#/groups', 'Groups']]),
    live(feed, signal, ({ group, coordinator }) => [
      facts({
        State: badges(groupState(group)),
        Lag: lag(group.summary),
        'Oldest unread': age(group.summary),
        Members: count(group.members),
        Coordinator: coordinator || 'None',
        Topics: topicsOf(group),
      }),
      chart(`group ${group.name}`, 'Lag', 'messages'),
    ]),
    listing(feed, signal, 'Partitions', filters('Partition, topic or member', { troubled: 'Only those stalled', by_lag: 'Most lag first' }), cursorTable),
  ];
}
