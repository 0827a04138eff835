// Calls the broker. The token lives as long as the tab, and travels only in a header.

const tokenKey = 'quire-token';
const patience = 20_000;

export const session = {
  get token() { return sessionStorage.getItem(tokenKey); },
  begin(token) { sessionStorage.setItem(tokenKey, token); },
  end() { sessionStorage.removeItem(tokenKey); },
};

// A Failure's status is 0 if the broker did not answer.
export class Failure extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  // passing says that the same request may work later, and that older answers still mean something.
  get passing() { return this.status === 0 || this.status >= 500; }
}

export async function get(path, signal) {
  const headers = session.token ? { Authorization: `Bearer ${session.token}` } : {};
  let response, body;
  try {
    response = await fetch(`api/${path}`, { headers, signal: AbortSignal.any([signal, AbortSignal.timeout(patience)]) });
    body = await response.json();
  } catch {
    throw new Failure(0, 'the broker that serves this console does not answer');
  }
  if (response.status === 401 && !signal.aborted) dispatchEvent(new CustomEvent('unauthenticated', { detail: body.error }));
  if (!response.ok) throw new Failure(response.status, body.error);
  return body;
}
