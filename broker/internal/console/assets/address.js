// The whole state of a page is in the address, after the #, so that it can be bookmarked.

// pathOf(['topics', name], {page: 2}) leaves out parameters that are empty.
export function pathOf(parts, parameters = {}) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return parts.map(encodeURIComponent).join('/') + (query && `?${query}`);
}

export const linkTo = (parts, parameters) => `#/${pathOf(parts, parameters)}`;

export function here() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)/);
  // Unlike decodeURIComponent, this does not throw at a stray %.
  const decode = (part) => new URLSearchParams(`part=${part}`).get('part');
  return { parts: path.split('/').filter(Boolean).map(decode), query: Object.fromEntries(new URLSearchParams(query)) };
}

// linkWith returns this page's address with some parameters changed.
export function linkWith(changes) {
  const { parts, query } = here();
  return linkTo(parts, { ...query, ...changes });
}

// go shows an address, afresh if it is the present one.
export function go(link) {
  if (link === location.hash) dispatchEvent(new HashChangeEvent('hashchange'));
  else location.hash = link;
}
