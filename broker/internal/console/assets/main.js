// Shows the page that the address names, or the sign-in form once the broker asks for a token.

import { here } from './address.js';
import { session } from './api.js';
import { h, update } from './dom.js';
import { poll } from './feed.js';
import { groupPage, groupsPage } from './groups.js';
import { pulse } from './health.js';
import { messagesPage } from './messages.js';
import { nodesPage } from './nodes.js';
import { overviewPage } from './overview.js';
import { partitionPage } from './partition.js';
import { jobsPage, queuePage, queuesPage } from './queues.js';
import { forgetSeries } from './series.js';
import { signInForm } from './signin.js';
import { topicPage } from './topic.js';
import { topicsPage } from './topics.js';
import { notice } from './widgets.js';

// Every second part of a path is a name.
const pages = new Map([
  ['', overviewPage],
  ['nodes', nodesPage],
  ['topics', topicsPage],
  ['topics/*', topicPage],
  ['topics/*/partitions/*', partitionPage],
  ['topics/*/partitions/*/messages', messagesPage],
  ['groups', groupsPage],
  ['groups/*', groupPage],
  ['queues', queuesPage],
  ['queues/*', queuePage],
  ['queues/*/jobs', jobsPage],
]);
const noPage = () => [notice('plain', 'There is no such page', h('a', { href: '#/' }, 'Go to the overview'))];

const main = document.querySelector('main');
const signOut = document.querySelector('#sign-out');

// A visit lasts as long as one token is in use, and a view as long as one address.
let visit, view, cluster;

function begin() {
  visit?.abort();
  visit = new AbortController();
  document.body.classList.remove('signed-out');
  signOut.hidden = !session.token;
  cluster = poll('cluster', visit.signal);
  cluster.watch(visit.signal, () => update(document.querySelector('#pulse'), pulse(cluster)));
  show();
}

function show() {
  if (visit.signal.aborted) return;
  view?.abort();
  view = new AbortController();
  const { parts, query } = here();
  const page = pages.get(parts.map((part, i) => i % 2 ? '*' : part).join('/')) ?? noPage;
  const focused = document.activeElement.dataset.id;
  main.replaceChildren(...page({ parts, query, cluster, signal: AbortSignal.any([visit.signal, view.signal]) }));
  document.title = [parts.join(' / '), 'Quire'].filter(Boolean).join(' · ');
  for (const a of document.querySelectorAll('.top nav a')) a.ariaCurrent = a.hash === `#/${parts[0] ?? ''}` ? 'page' : null;
  scrollTo(0, 0);
  restoreFocus(focused, view.signal);
}

// restoreFocus puts the keyboard back on the control that was used, which may come only with the data.
function restoreFocus(id, signal) {
  if (document.activeElement === document.body) main.focus({ preventScroll: true });
  if (!id) return;
  const attempt = () => {
    const control = document.activeElement === main ? main.querySelector(`[data-id="${id}"]`) : null;
    control?.focus();
    control?.select?.();
    if (document.activeElement !== main) observer.disconnect();
  };
  const observer = new MutationObserver(attempt);
  observer.observe(main, { childList: true, subtree: true });
  signal.addEventListener('abort', () => observer.disconnect());
  attempt();
}

function end(refusal) {
  visit.abort();
  session.end();
  forgetSeries();
  document.body.classList.add('signed-out');
  document.title = 'Sign in · Quire';
  signOut.hidden = true;
  update(document.querySelector('#pulse'));
  main.replaceChildren(signInForm(refusal, (token) => {
    session.begin(token);
    begin();
  }));
  main.querySelector('input').focus();
}

addEventListener('hashchange', show);
addEventListener('unauthenticated', ({ detail }) => end(session.token && detail));
signOut.addEventListener('click', () => end());
begin();
