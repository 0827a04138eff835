// The cluster's health, in words.

import { h } from './dom.js';
import { explainFailure } from './feed.js';
import { plural, sentence } from './format.js';
import { badge, notice } from './widgets.js';

const nodesOf = (cluster) => [...cluster.brokers, ...cluster.bookies, ...cluster.metastore];

// The cluster is healthy without a node that holds nothing any more, but that is still worth a word.
function verdict(cluster) {
  const down = nodesOf(cluster).filter((n) => !n.live).length;
  if (cluster.stale) return ['bad', 'Metastore out of reach'];
  if (!cluster.healthy) return ['bad', 'Degraded'];
  return down > 0 ? ['warn', `Healthy, with ${plural(down, 'node')} down`] : ['good', 'Healthy'];
}

export function pulse({ data, failure }) {
  if (failure) return failure.passing && badge('bad', 'No answer');
  return data && h('a', { href: '#/' }, badge(...verdict(data)));
}

export function health(cluster) {
  const roles = { broker: cluster.brokers, bookie: cluster.bookies };
  const down = Object.entries(roles).flatMap(([role, nodes]) => nodes.filter((n) => !n.live).map((n) => `${role} ${n.address} is down`));
  const problems = [...down, ...cluster.problems ?? []];
  return notice(...verdict(cluster),
    cluster.healthy && h('p', {}, 'Every partition is served, every ledger has its replicas, and the metastore is in step.'),
    problems.length > 0 && h('ul', {}, problems.map((problem) => h('li', {}, sentence(problem)))));
}

export function explainCluster(failure, answeredAt) {
  if (failure.status !== 403) return explainFailure(failure, answeredAt);
  return notice('plain', 'Your token covers only some names', h('p', {}, 'Health and nodes take a token with a right on all names.'));
}
