// The plots. The service keeps only totals, so the page builds the history from its own polls.

const LEAST_SPAN_MS = 30_000;
const MOST_SPAN_MS = 300_000;
const GAP_MS = 5000; // points further apart than this are not joined by a line
const FAILURES = ["error", "timeout", "crash", "refused"];

let points = [];
let previous = null;

// Interpolates within a bucket, as Prometheus does. `counts` is cumulative, and ends in the total.
function p95(counts, bounds) {
  const rank = 0.95 * counts.at(-1);
  if (!rank) return null;
  const i = counts.findIndex((count) => count >= rank);
  if (i === bounds.length) return bounds.at(-1);
  const [low, below] = i ? [bounds[i - 1], counts[i - 1]] : [0, 0];
  return low + ((bounds[i] - low) * (rank - below)) / (counts[i] - below);
}

const countsOf = (histogram) => [...histogram.buckets, histogram.count];

function totalsOf({ handlers, bounds_ms, uptime_ms, time }) {
  const counts = (key) => {
    const each = handlers.map((handler) => countsOf(handler[key]));
    return [...bounds_ms, Infinity].map((_, i) => sum(each.map((row) => row[i])));
  };
  return {
    at: uptime_ms,
    startedAt: time * 1000 - uptime_ms,
    ok: sum(handlers.map((each) => each.outcomes.ok)),
    failed: sum(handlers.flatMap((each) => FAILURES.map((name) => each.outcomes[name]))),
    queue: counts("queue_time"),
    run: counts("run_time"),
  };
}

function addPoint(status) {
  const now = totalsOf(status);
  const sameService = previous && now.at > previous.at && Math.abs(now.startedAt - previous.startedAt) < 1000;
  const point = { at: now.at, queued: status.queued, running: Math.max(status.active - status.queued, 0) };
  if (sameService) {
    const seconds = (now.at - previous.at) / 1000;
    for (const key of ["ok", "failed"]) point[key] = (now[key] - previous[key]) / seconds;
    for (const key of ["queue", "run"]) {
      point[key] = p95(now[key].map((count, i) => count - previous[key][i]), status.bounds_ms);
    }
  }
  points = [...(sameService ? points : []).filter((each) => now.at - each.at <= MOST_SPAN_MS), point];
  previous = now;
}

// The share of calls that failed, among those that ended during the last ten polls.
function failingShare() {
  const lately = points.slice(-10);
  const [ok, failed] = ["ok", "failed"].map((key) => sum(lately.map((each) => each[key] ?? 0)));
  return failed && failed / (ok + failed);
}

function svg(tag, attributes, children = []) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function segmentsOf(key) {
  const segments = [];
  points.forEach((point, i) => {
    if (point[key] == null) return;
    const before = points[i - 1];
    if (before?.[key] == null || point.at - before.at > GAP_MS) segments.push([]);
    segments.at(-1).push(point);
  });
  return segments;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value) * power;
}

function plot(id, format, series) {
  const last = points.at(-1);
  const span = Math.max(last.at - points[0].at, LEAST_SPAN_MS);
  const top = roundUp(Math.max(1, ...series.flatMap(([key]) => points.map((each) => each[key] ?? 0))));
  const x = (point) => 100 - (100 * (last.at - point.at)) / span;
  const shapes = series.toReversed().flatMap(([key, , tone]) =>
    segmentsOf(key).flatMap((segment) => {
      const line = [segment[0], ...segment].map((each) => `${x(each)},${100 - (100 * each[key]) / top}`).join(" ");
      return [
        svg("polygon", { class: tone, points: `${x(segment[0])},100 ${line} ${x(segment.at(-1))},100` }),
        svg("polyline", { class: tone, points: line }),
      ];
    }));
  const readings = series.map(([key, label, tone]) =>
    el("span", "reading", [el("span", `toned ${tone}`, last[key] == null ? "–" : format(last[key])), dim(` ${label}`)]));
  const section = byId(id);
  section.replaceChildren(
    section.firstChild,
    el("div", "heading", readings),
    el("div", "scale", [dim(""), dim(format(top))]),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" }, shapes),
    el("div", "scale", [dim(`${duration(span)} ago`), dim("now")]),
  );
}

function showPlots(status) {
  addPoint(status);
  plot("throughput", (n) => `${amount(n)}/s`, [["ok", "ok", "good"], ["failed", "failed", "bad"]]);
  plot("depth", amount, [["queued", "queued", "warn"], ["running", "in workers", "busy"]]);
  plot("latency", duration, [["queue", "in the queue", "warn"], ["run", "running", "busy"]]);
}
