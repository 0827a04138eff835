// Puts numbers and times into words. Offsets arrive as strings, and never become a Number.

const grouped = new Intl.NumberFormat('en');
const compact = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });

export const count = (n) => grouped.format(BigInt(n));
export const roughly = (n) => compact.format(n);
export const plural = (n, noun) => `${count(n)} ${noun}${BigInt(n) === 1n ? '' : 's'}`;
export const sentence = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;

// atLeast gives a count of which a part may be missing.
export const atLeast = (n, partial) => !partial ? count(n) : BigInt(n) > 0n ? `≥ ${count(n)}` : 'Not known';

// range names the offsets from first up to, not including, next.
export const range = (first, next) => `${first} to ${BigInt(next) - 1n}`;

export function bytes(n) {
  const units = ['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB'];
  const power = Math.floor(Math.log2(Math.max(n, 1)) / 10);
  return `${Number((n / 1024 ** power).toFixed(1))} ${units[power]}`;
}

export function duration(ms) {
  const [size, unit] = [[86_400_000, 'd'], [3_600_000, 'h'], [60_000, 'min'], [1000, 's']].find(([size]) => ms >= size) ?? [1, 'ms'];
  return `${Number((ms / size).toFixed(1))} ${unit}`;
}

// moment gives a time in UTC. A producer's timestamp may be any number at all.
export function moment(ms) {
  const date = new Date(Number(ms));
  return Number.isNaN(date.getTime()) ? `${ms} ms` : date.toISOString().replace('T', ' ').slice(0, -1);
}

export const clock = (ms) => `${moment(ms).slice(11, 19)} UTC`;
