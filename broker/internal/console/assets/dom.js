// Makes and updates elements. A string only ever becomes a text node.

// h('td.number', {title: 'Lag'}, child, ...). Attributes and children that are false or missing are left out.
export function h(spec, attributes, ...children) {
  const [tag, ...classes] = spec.split('.');
  return fill(document.createElement(tag), classes, attributes, children);
}

export function svg(spec, attributes, ...children) {
  const [tag, ...classes] = spec.split('.');
  return fill(document.createElementNS('http://www.w3.org/2000/svg', tag), classes, attributes, children);
}

const present = (value) => value !== undefined && value !== null && value !== false;

function fill(element, classes, attributes, children) {
  for (const [name, value] of Object.entries(attributes).filter(([, value]) => present(value))) {
    if (typeof value === 'function') element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.classList.add(...classes);
  element.append(...children.flat(Infinity).filter(present));
  return element;
}

// update gives an element new children, but changes only what differs, so that a
// refresh leaves the focus, selected text and open details alone. An old node
// keeps its listeners. Where there is a data-key, it says which node is which.
export function update(element, ...children) {
  merge(element, h('div', {}, children));
}

const identity = (node) => node.dataset?.key ?? node.nodeName;

function merge(element, model) {
  const unused = Map.groupBy(element.childNodes, identity);
  const pairs = [...model.childNodes].map((wanted) => [wanted, unused.get(identity(wanted))?.shift()]);
  for (const node of [...unused.values()].flat()) node.remove();
  let next = element.firstChild;
  for (const [wanted, old] of pairs) {
    if (old) revise(old, wanted);
    if (old === next) next = next.nextSibling;
    else element.insertBefore(old ?? wanted, next);
  }
}

function revise(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== 'open' && !model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  merge(node, model);
}
