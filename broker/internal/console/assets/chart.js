// Draws a series in a box of 100 by 100, which is stretched to fit.

import { h, svg } from './dom.js';
import { clock, roughly } from './format.js';
import { latest, pointsOf } from './series.js';
import { card, quiet } from './widgets.js';

const shortestSpan = 30_000;

// ceiling returns a round number, with a round half, that is at least n.
function ceiling(n) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(n, 1)));
  return [2, 3, 4, 6, 8, 10].find((step) => step * unit >= n) * unit;
}

function frame(name) {
  const points = pointsOf(name), known = points.filter((p) => p.value !== null);
  const to = points.at(-1)?.at ?? Date.now(), from = Math.min(known[0]?.at ?? to, to - shortestSpan);
  const top = ceiling(Math.max(0, ...known.map((p) => p.value)));
  const x = (p) => (100 * (p.at - from) / (to - from)).toFixed(2), y = (p) => (100 - 100 * p.value / top).toFixed(2);
  const runs = [[]];
  for (const p of points) {
    if (p.value === null) runs.push([]);
    else runs.at(-1).push(p);
  }
  const trace = (wrap) => runs.filter((run) => run.length > 0).map((run) => wrap(run, run.map((p) => `L${x(p)} ${y(p)}`).join(''))).join('');
  const shapes = [
    svg('path.area', { d: trace((run, line) => `M${x(run[0])} 100${line}V100Z`) }),
    svg('path.line', { d: trace((run, line) => `M${x(run[0])} ${y(run[0])}${line}`) }),
  ];
  return { known, from, to, top, x, shapes };
}

const plot = (...shapes) => svg('svg.plot', { viewBox: '0 0 100 100', preserveAspectRatio: 'none', 'aria-hidden': true }, shapes);

export const spark = (name) => h('div.spark', {}, plot(frame(name).shapes));

export function chart(name, title, unit, remark) {
  const { known, from, to, top, x, shapes } = frame(name), now = latest(name);
  const readings = known.slice(1).map((p, i) => svg('rect.reading', { x: x(known[i]), width: x(p) - x(known[i]), height: 100 },
    svg('title', {}, `${clock(p.at)}: ${roughly(p.value)} ${unit}`)));
  const figure = now === null ? quiet(pointsOf(name).length > 1 ? 'Not known' : 'Measuring…')
    : h('span', {}, h('strong.latest', {}, roughly(now)), quiet(` ${unit}`));
  return card([title, remark && h('span.remark', {}, remark)], figure, h('figure.chart', {},
    h('div.scale', {}, [top, top / 2, 0].map((n) => h('span', {}, roughly(n)))),
    plot(svg('path.rule', { d: 'M0 0H100M0 50H100M0 100H100' }), shapes, readings),
    h('div.row.spread.times', {}, [from, (from + to) / 2, to].map((at) => h('span', {}, clock(at))))));
}
