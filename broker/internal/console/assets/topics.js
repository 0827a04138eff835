// The list of topics.

import { linkTo } from './address.js';
import { spark } from './chart.js';
import { live, pollNames } from './feed.js';
import { atLeast, count, plural, roughly } from './format.js';
import { latest, recordRate } from './series.js';
import { badges, empty, heading, link, nameFilters, nameList, quiet, table, toneOf } from './widgets.js';

export const noTopics = () => empty('No topics to show', 'There are none, or none that you may see. The console only reads, so make one from the command line:', 'quire topic create orders');

export function topicState({ summary, error }) {
  if (!summary) return [error ? ['bad', error] : ['plain', 'Open it to measure it']];
  const troubles = [
    ['bad', summary.unserved, 'not served'],
    ['bad', summary.unwritable, 'taking no writes'],
    ['warn', summary.short, 'short of replicas'],
    ['warn', summary.with_gaps, 'with gaps'],
  ].filter(([, n]) => n > 0).map(([tone, n, words]) => [tone, `${plural(n, 'partition')} ${words}`]);
  return troubles.length > 0 ? troubles : [['good', 'Healthy']];
}

export const held = ({ messages, unserved }) => atLeast(messages, unserved > 0);

function rate(topic) {
  const now = latest(`topic ${topic.name}`);
  return now === null ? quiet('–') : roughly(now);
}

export function topicTable(topics) {
  return table([
    ['Topic', (t) => link(linkTo(['topics', t.name]), t.name)],
    ['State', (t) => badges(topicState(t))],
    ['Partitions', (t) => count(t.partitions), 'number'],
    ['Replicas', (t) => t.replicas, 'number'],
    ['Messages', (t) => t.summary ? held(t.summary) : quiet('–'), 'number'],
    ['Messages/s', rate, 'number'],
    ['Trend', (t) => spark(`topic ${t.name}`), 'trend'],
  ], topics, (t) => t.name, (t) => toneOf(topicState(t)));
}

export function topicsPage(page) {
  return [
    heading('Topics', [], nameFilters('Name contains')),
    live(pollNames(page, recordRate), page.signal, (topics) => nameList(topics, 'topic', topicTable, noTopics)),
  ];
}
