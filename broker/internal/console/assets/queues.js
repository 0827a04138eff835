// The list of queues, and one queue's counts, blocked keys and jobs.

import { go, here, linkTo, linkWith, pathOf } from './address.js';
import { chart, spark } from './chart.js';
import { h } from './dom.js';
import { live, poll, pollNames } from './feed.js';
import { count, duration, plural, sentence } from './format.js';
import { preview, visible } from './message.js';
import { record } from './series.js';
import { badge, badges, card, empty, facts, heading, link, nameFilters, nameList, notice, pager, quiet, step, table, toneOf } from './widgets.js';

// A token sees only the queues that it may consume from, so there may be others.
const noQueues = () => empty('No queues to show', 'A queue shares a topic among workers:', 'quire queue create emails --topic orders');

const unfinished = ({ ready, leased, waiting }) => Number(ready) + leased + waiting;
const recordQueue = ({ name, summary }) => record(`queue ${name}`, summary ? unfinished(summary) : null);
const age = (summary) => summary.oldest_ms > 0 ? duration(summary.oldest_ms) : quiet('–');
const topicLink = (name) => h('a', { href: linkTo(['topics', name]) }, name);

function queueState({ summary: s, error, paused }) {
  if (!s) return [error ? ['bad', error] : ['plain', 'Open it to measure it']];
  const troubles = [
    s.note && ['bad', 'In trouble'],
    paused && ['warn', 'Paused'],
    s.blocked > 0 && ['warn', `${plural(s.blocked, 'key')} blocked`],
    s.dead !== '0' && ['warn', 'Dead letters'],
    s.skipped !== '0' && ['warn', `${plural(s.skipped, 'offset')} skipped`],
  ].filter(Boolean);
  if (troubles.length > 0) return troubles;
  if (s.leased > 0) return [['good', 'Working']];
  return [unfinished(s) > 0 ? ['plain', 'Nothing leased'] : ['good', 'Caught up']];
}

function queueTable(queues) {
  const measured = (cell) => (q) => q.summary ? cell(q.summary) : quiet('–');
  return table([
    ['Queue', (q) => link(linkTo(['queues', q.name]), q.name)],
    ['State', (q) => [badges(queueState(q)), q.summary?.note && quiet(sentence(q.summary.note))]],
    ['Topic', (q) => topicLink(q.topic)],
    ['Ready', measured((s) => count(s.ready)), 'number'],
    ['Leased', measured((s) => count(s.leased)), 'number'],
    ['Waiting', measured((s) => count(s.waiting)), 'number'],
    ['Dead', measured((s) => count(s.dead)), 'number'],
    ['Oldest', measured(age), 'number'],
    ['Trend', (q) => spark(`queue ${q.name}`), 'trend'],
  ], queues, (q) => q.name, (q) => toneOf(queueState(q)));
}

export function queuesPage(page) {
  return [
    heading('Queues', [], nameFilters('Queue or topic')),
    live(pollNames(page, recordQueue), page.signal, (queues) => nameList(queues, 'queue', queueTable, noQueues)),
  ];
}

const jobState = (job) => ({
  LEASED: ['plain', 'Leased'],
  RETRYING: ['warn', `Retry in ${duration(job.retry_in_ms)}`],
  DYING: ['bad', 'Being dead-lettered'],
  DEAD: ['bad', 'Dead'],
})[job.state];

const jobId = (job) => `${job.partition}:${job.offset}`;
const jobsLink = (queue, state) => linkTo(['queues', queue.name, 'jobs'], state ? { state } : {});

function jobLink(queue, job) {
  const href = linkTo(['topics', queue.topic, 'partitions', job.partition, 'messages'], { from: job.offset });
  return h('a', { href, title: 'Browse from this partition and offset' }, jobId(job));
}

// jobTable takes the title of the column that names each job, and any more columns.
function jobTable(queue, jobs, title, ...more) {
  return table([
    ['Key', (job) => preview(job.key), 'words'],
    [title, (job) => jobLink(queue, job), 'nowrap'],
    ['State', (job) => badge(...jobState(job))],
    ['Worker', (job) => job.worker ? h('code', {}, job.worker) : quiet(job.state === 'LEASED' ? 'Not known' : '–'), 'words'],
    ['Failed attempts', (job) => `${count(job.failures)} of ${count(queue.max_attempts)}`, 'number'],
    ['Last reason', (job) => job.reason ? h('code.content', {}, visible(job.reason)) : quiet('–'), 'words'],
    ...more,
  ], jobs, jobId, (job) => jobState(job)[0]);
}

function keyTable(queue, keys) {
  const more = queue.summary.blocked > keys.total && quiet(`The ${count(keys.total)} of ${count(queue.summary.blocked)} with most waiting`);
  return card('Blocked keys', more,
    keys.total === 0 ? empty('No key is blocked') : jobTable(queue, keys.rows, 'Blocked by', ['Behind it', (k) => count(k.waiting), 'number']),
    pager(keys, 'key'));
}

function queueView({ queue, coordinator, keys, long_running: slow, long_running_ms: slowMs }) {
  const s = queue.summary;
  return [
    s.note && notice('bad', 'This queue is in trouble', h('p', {}, sentence(s.note))),
    slow && notice('warn', 'A job has run unusually long', h('p', {}, 'Job ', jobLink(queue, slow), ` has been with ${slow.worker || 'a worker'} for ${duration(slowMs)}.`)),
    facts({
      State: badges(queueState(queue)),
      Ready: count(s.ready),
      Leased: count(s.leased),
      Waiting: count(s.waiting),
      Dead: count(s.dead),
      Oldest: age(s),
      'Skipped offsets': count(s.skipped),
    }),
    chart(`queue ${queue.name}`, 'Not done', 'messages'),
    queue.ordered && keyTable(queue, keys),
    facts({
      Topic: topicLink(queue.topic),
      'Dead letters': topicLink(queue.dead_letter),
      Order: queue.ordered ? 'By key' : 'None',
      Lease: duration(queue.lease_ms),
      Attempts: count(queue.max_attempts),
      Backoff: `${duration(queue.backoff_ms)} to ${duration(queue.max_backoff_ms)}`,
      'Job timeout': queue.job_timeout_ms > 0 ? duration(queue.job_timeout_ms) : 'Off',
      Coordinator: coordinator,
    }),
  ];
}

export function queuePage({ parts, query, signal }) {
  const feed = poll(pathOf(parts, query), signal, ({ queue }) => recordQueue(queue));
  const queue = { name: parts[1] };
  const actions = h('nav.row', { 'aria-label': 'Jobs' }, step('Jobs', jobsLink(queue)), step('Dead letters', jobsLink(queue, 'dead')));
  return [heading(queue.name, [['#/queues', 'Queues']], actions), live(feed, signal, queueView)];
}

function jobFilters() {
  const { parts, query } = here();
  const apply = (event) => {
    event.preventDefault();
    go(linkTo(parts, Object.fromEntries(new FormData(form))));
  };
  const choice = ([value, label]) => h('label', {},
    h('input', { type: 'radio', name: 'state', value, checked: value === (query.state ?? ''), change: apply, 'data-id': label }), label);
  const form = h('form.row.controls', { role: 'search', submit: apply },
    h('input.wide', { type: 'search', name: 'key', value: query.key, placeholder: 'Exact key', 'aria-label': 'Exact key', 'data-id': 'key' }),
    h('button', { 'data-id': 'apply' }, 'Filter'),
    [['', 'All'], ['leased', 'Leased'], ['retrying', 'Retrying'], ['dead', 'Dead']].map(choice));
  return form;
}

function jobsView({ queue, rows, next }) {
  const { start } = here().query;
  const nothing = () => next ? empty('Nothing matches so far', 'The search goes on in the next page.') : empty('No jobs to show', 'A job is listed from its first attempt until it is done.');
  return card(null, null, rows.length > 0 ? jobTable(queue, rows, 'Job') : nothing(),
    Boolean(start || next) && h('footer.row.spread', {},
      quiet('By partition and offset, and then the dead letters'),
      h('nav.row', { 'aria-label': 'Pages of jobs' },
        step('First', start && linkWith({ start: '' })), step('Next', next && linkWith({ start: next })))));
}

export function jobsPage({ parts, query, signal }) {
  const trail = [['#/queues', 'Queues'], [linkTo(parts.slice(0, 2)), parts[1]]];
  return [heading('Jobs', trail, jobFilters()), live(poll(pathOf(parts, query), signal), signal, jobsView)];
}
