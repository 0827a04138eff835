// What the charts draw. A broker keeps no history, so it is gathered here while the tab is open.

const memory = 5 * 60_000;
// A partition's end leaps by about 2^32 across a gap, which is no traffic.
const leap = 2n ** 31n;

const all = new Map();

export const pointsOf = (name) => all.get(name)?.points ?? [];
export const latest = (name) => pointsOf(name).at(-1)?.value ?? null;
export const forgetSeries = () => all.clear();

// record adds a point. A value of null breaks the line.
export function record(name, value) {
  const at = Date.now();
  all.set(name, { points: [...pointsOf(name).filter((p) => p.at > at - memory), { at, value }] });
  for (const [other, { points }] of all) {
    if (points.at(-1).at < at - memory) all.delete(other);
  }
}

// recordRate adds a topic's messages a second since its last summary.
export function recordRate({ name, summary }) {
  const key = `topic ${name}`, at = performance.now(), last = all.get(key)?.last;
  // Moving between pages reads twice in quick succession, which would be noise.
  if (last && at - last.at < 1000) return;
  let rate = null;
  if (summary?.answered > 0 && summary.basis === last?.summary?.basis) {
    const written = BigInt.asUintN(64, BigInt(summary.written) - BigInt(last.summary.written));
    if (written < leap) rate = Number(written) * 1000 / (at - last.at);
  }
  record(key, rate);
  all.get(key).last = { at, summary };
}

export const recordLag = ({ name, summary }) => record(`group ${name}`, summary?.unknown === 0 ? Number(summary.lag) : null);
