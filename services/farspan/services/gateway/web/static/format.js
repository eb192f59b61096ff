// Numbers for people to read.

export const count = (number) => Math.round(number).toLocaleString("en");
export const percent = (part, whole) => (whole ? `${Math.floor((100 * part) / whole)}%` : "–");
export const gibibytes = (bytes) => `${(bytes / 2 ** 30).toFixed(1)} GiB`;

export function duration(seconds) {
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  return seconds < 120 ? `${seconds.toFixed(1)} s` : `${count(seconds / 60)} min`;
}

export function ago(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s ago`;
  return seconds < 3600 ? `${Math.floor(seconds / 60)} min ago` : `${Math.floor(seconds / 3600)} h ago`;
}
