// Numbers and times, as text. A value that is unknown is shown as a dash.

const UNKNOWN = "–";
const UNITS_MS = { d: 864e5, h: 36e5, min: 6e4, s: 1e3 };

function amount(number) {
  if (number == null) return UNKNOWN;
  const precision = number < 10 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 0 };
  return number.toLocaleString("en", precision);
}

const plural = (count, noun) => `${amount(count)} ${noun}${count === 1 ? "" : "s"}`;
const rate = (perSecond) => (perSecond == null ? UNKNOWN : `${amount(perSecond)}/s`);
const mebibytes = (bytes) => (bytes == null ? UNKNOWN : `${amount(bytes / 2 ** 20)} MiB`);
const words = (identifier) => identifier.replaceAll("_", " ");

function duration(ms) {
  if (ms == null) return UNKNOWN;
  const [unit, size] = Object.entries(UNITS_MS).find(([, size]) => ms >= size) ?? ["ms", 1];
  return ms > 0 && ms < 0.1 ? "<0.1 ms" : `${amount(ms / size)} ${unit}`;
}

// A time in seconds since 1970, in the reader's zone. It has its date unless that is today.
function clock(time) {
  const date = new Date(time * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? {} : { dateStyle: "medium" };
  return date.toLocaleString([], { ...day, timeStyle: "medium", hourCycle: "h23" });
}

const ago = (time, now) => `${duration(Math.max(now - time, 1) * 1000)} ago`;
