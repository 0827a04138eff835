// The form that asks for a token.

import { h } from './dom.js';
import { sentence } from './format.js';
import { quiet } from './widgets.js';

// signInForm says why the last token was refused, if there was one.
export function signInForm(refusal, signIn) {
  // The field has no name, so that not even a plain submission could put it in an address.
  const token = h('input', { type: 'password', required: true, autocomplete: 'off', pattern: '\\s*[!-~]+\\s*', title: 'A token is one word, in ASCII.' });
  const submit = (event) => {
    event.preventDefault();
    signIn(token.value.trim());
  };
  return h('form.card.stack.sign-in', { submit },
    h('h1', {}, 'Sign in'),
    quiet('The console shows what your token allows, and changes nothing. The token is kept until this tab is closed.'),
    h('label', {}, 'Token', token),
    refusal && h('p.toned.bad', { role: 'alert' }, sentence(refusal)),
    h('button.primary', {}, 'Sign in'));
}
