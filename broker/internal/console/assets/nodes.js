// Brokers, bookies and metastore nodes.

import { h } from './dom.js';
import { live } from './feed.js';
import { count } from './format.js';
import { explainCluster, health } from './health.js';
import { badges, card, empty, heading, quiet, table, toneOf } from './widgets.js';

const roles = [
  { key: 'brokers', title: 'Brokers', holds: 'Partitions' },
  { key: 'bookies', title: 'Bookies', holds: 'Ledgers' },
  { key: 'metastore', title: 'Metastore' },
];

function stateOf(node, role, cluster) {
  if (cluster.stale) return [['plain', node.live ? 'Last seen live' : 'Last seen down']];
  if (!node.live) return [['bad', 'Down']];
  if (node.draining) return [['warn', 'Draining']];
  if (role.key === 'bookies' && !node.writable) return [['warn', 'Takes no writes']];
  return [['good', node.leader ? 'Leader' : 'Live']];
}

function tally(nodes, cluster) {
  const up = nodes.filter((n) => n.live).length;
  return !cluster.stale && h('span.toned', { class: up < nodes.length || up === 0 ? 'bad' : 'plain' }, `${up} of ${nodes.length} live`);
}

// rosters shows a few nodes of each role, those in trouble first.
export function rosters(cluster) {
  const most = 5, rank = { bad: 0, warn: 1, plain: 2, good: 2 };
  return h('div.columns', {}, roles.map((role) => {
    const nodes = cluster[role.key].map((node) => ({ ...node, state: stateOf(node, role, cluster) }))
      .sort((a, b) => rank[toneOf(a.state)] - rank[toneOf(b.state)]);
    return card(role.title, tally(nodes, cluster), h('ul.roster', {},
      nodes.slice(0, most).map((node) => h('li.row.spread', {}, h('code', {}, node.address), badges(node.state))),
      nodes.length > most && h('li', {}, h('a', { href: '#/nodes' }, `and ${nodes.length - most} more`))));
  }));
}

function nodeTable(role, cluster) {
  const nodes = cluster[role.key], state = (node) => stateOf(node, role, cluster);
  return card(role.title, tally(nodes, cluster), nodes.length === 0 ? empty('None has joined') : h('div.nodes', {}, table([
    ['Address', (n) => h('code.name', {}, n.address)],
    ['State', (n) => badges(state(n))],
    [role.holds, (n) => role.holds && count(n.holds), 'number'],
    ['Id', (n) => h('code.quiet', {}, n.id)],
    ['Version', (n) => quiet(n.version)],
    ['Note', (n) => n.note],
  ], nodes, (n) => n.id, (n) => toneOf(state(n)))));
}

export function nodesPage({ cluster, signal }) {
  return [heading('Nodes'), live(cluster, signal, (c) => [health(c), roles.map((role) => nodeTable(role, c))], explainCluster)];
}
