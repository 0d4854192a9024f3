// Bars: a key that is down from `start` to `end`, in seconds.

const rounded = (seconds) => Math.round(seconds * 1e6) / 1e6;

/** Within the shot's length, and with those of one key that touch made one. */
export function tidied(bars, seconds) {
  const tidy = [];
  for (const bar of bars.toSorted((one, other) => one.key.localeCompare(other.key) || one.start - other.start)) {
    const [start, end] = [rounded(Math.max(bar.start, 0)), rounded(Math.min(bar.end, seconds))];
    const last = tidy.at(-1);
    if (end - start < 0.001) continue;
    if (last?.key === bar.key && start <= last.end) last.end = Math.max(last.end, end);
    else tidy.push({ key: bar.key, start, end });
  }
  return tidy;
}

export const shifted = (bars, by) => bars.map((bar) => ({ ...bar, start: bar.start + by, end: bar.end + by }));

/** `part` is "start", "end" or "whole". A bar stays in the shot, and at least `least` long. */
export function dragged(bar, part, by, seconds, least) {
  const within = (value, low, high) => Math.min(Math.max(value, low), high);
  if (part === "start") return { ...bar, start: Math.max(0, Math.min(bar.start + by, bar.end - least)) };
  if (part === "end") return { ...bar, end: within(bar.end + by, bar.start + least, seconds) };
  return shifted([bar], within(by, -bar.start, seconds - bar.end))[0];
}
