// One topic, and its partitions.

import { linkTo, pathOf } from './address.js';
import { chart } from './chart.js';
import { h } from './dom.js';
import { listing, live, poll } from './feed.js';
import { bytes, count, duration } from './format.js';
import { copies, heldUp, owner, partitionState } from './partition.js';
import { recordRate } from './series.js';
import { held, topicState } from './topics.js';
import { badges, card, empty, facts, filters, heading, link, pager, quiet, step, table, toneOf } from './widgets.js';

function retention({ retention_ms: ms, retention_bytes: size }) {
  return [ms > 0 && duration(ms), size > 0 && `${bytes(size)} a partition`].filter(Boolean).join(', or ') || 'For ever';
}

function summary({ topic }) {
  return [
    facts({
      State: badges(topicState(topic)),
      Messages: held(topic.summary),
      Partitions: count(topic.partitions),
      Replicas: `${topic.replicas}, quorum ${topic.quorum}`,
      Durability: topic.buffered ? 'Buffered' : 'Synced',
      Retention: retention(topic),
      ...(topic.compact_interval_ms > 0 && { Compaction: `Every ${duration(topic.compact_interval_ms)}` }),
    }),
    chart(`topic ${topic.name}`, 'Throughput', 'messages/s', topic.summary.unserved > 0 && 'of the partitions that are served'),
  ];
}

function partitionTable({ topic, partitions }) {
  const at = (p, ...rest) => ['topics', topic.name, 'partitions', p.id, ...rest];
  return card(null, null, partitions.total === 0 ? empty('No partition matches') : table([
    ['Partition', (p) => link(linkTo(at(p)), p.id)],
    ['State', (p) => [
      badges(partitionState(p)), p.error && quiet(p.error), p.open_transaction && quiet(heldUp(p.open_transaction)),
    ]],
    ['Owner', owner, 'nowrap'],
    ['Writing to', (p) => copies(p.write_set)],
    ['Start', (p) => p.start, 'number'],
    ['End', (p) => p.error ? quiet('Not known') : p.end, 'number'],
    ['Messages', (p) => h('a', { href: linkTo(at(p, 'messages')) }, p.error ? 'Browse' : count(p.messages)), 'number'],
  ], partitions.rows, (p) => p.id, (p) => toneOf(partitionState(p))), pager(partitions, 'partition'));
}

export function topicPage({ parts, query, signal }) {
  const name = parts[1], feed = poll(pathOf(parts, query), signal, ({ topic }) => recordRate(topic));
  return [
    heading(name, [['#/topics', 'Topics']], h('div.row', {},
      step('Its groups', linkTo(['groups'], { filter: name })),
      step('Browse messages', linkTo([...parts, 'partitions', 0, 'messages'])))),
    live(feed, signal, summary),
    listing(feed, signal, 'Partitions', filters('Partition, broker or bookie', { troubled: 'Only those in trouble' }), partitionTable),
  ];
}
