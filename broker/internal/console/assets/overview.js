// The first page: what is wrong, if anything, and what is going on.

import { chart } from './chart.js';
import { h } from './dom.js';
import { explainFailure, live, poll } from './feed.js';
import { plural } from './format.js';
import { groupTable, noGroups } from './groups.js';
import { explainCluster, health } from './health.js';
import { rosters } from './nodes.js';
import { latest, record, recordLag, recordRate } from './series.js';
import { noTopics, topicTable } from './topics.js';
import { card } from './widgets.js';

function recordTotal({ rows }) {
  rows.forEach(recordRate);
  const rates = rows.map((topic) => latest(`topic ${topic.name}`)).filter((rate) => rate !== null);
  record('total', rates.length > 0 ? rates.reduce((a, b) => a + b) : null);
}

const more = (list, noun) => list.next && h('a', { href: `#/${noun}s` }, `All ${noun}s`);

function traffic(topics) {
  if (topics.rows.length === 0) return card('Topics', null, noTopics());
  const measured = topics.rows.filter((topic) => topic.summary).length;
  return [
    chart('total', 'Throughput', 'messages/s', measured < topics.rows.length || topics.next ? `of only ${plural(measured, 'topic')}` : 'of the topics below'),
    card('Topics', more(topics, 'topic'), topicTable(topics.rows)),
  ];
}

export function overviewPage({ cluster, signal }) {
  // One notice is enough to say that the broker is gone.
  const unlessSaid = (failure, answeredAt) => (failure.status !== 0 || cluster.failure?.status !== 0) && explainFailure(failure, answeredAt);
  return [
    live(cluster, signal, (c) => [health(c), rosters(c)], explainCluster),
    live(poll('topics', signal, recordTotal), signal, traffic, unlessSaid),
    live(poll('groups', signal, ({ rows }) => rows.forEach(recordLag)), signal,
      (groups) => card('Groups', more(groups, 'group'), groups.rows.length === 0 ? noGroups() : groupTable(groups.rows)), unlessSaid),
  ];
}
