// Plots the supervisor's history. Each is drawn in a box of 100 by 100, which CSS stretches.

const LEAST_SPAN_S = 60;
const RECENT_SPAN_S = 300;

const PLOTS = [
  {
    title: "Calls ended",
    format: rate,
    lines: [
      { key: "ok", label: "ok", tone: "ok" },
      { key: "failed", label: "failed", tone: "critical" },
      { key: "shed", label: "shed", tone: "warning" },
    ],
  },
  {
    title: "Queue depth",
    format: amount,
    lines: [
      { key: "running", label: "running", tone: "busy" },
      { key: "queued", label: "waiting", tone: "warning" },
      { key: "jobs_due", label: "jobs due", tone: "quiet", isOptional: true },
    ],
  },
  {
    title: "Latency, 95th percentile",
    format: duration,
    lines: [
      { key: "run_p95_ms", label: "running", tone: "busy" },
      { key: "queue_p95_ms", label: "waiting", tone: "warning" },
    ],
  },
];

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 1.5, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value) * power;
}

// Splits the points wherever one has no value, as when no call ended to give a latency.
function runsOf(points, key) {
  const runs = [[]];
  for (const point of points) {
    if (point[key] == null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}

function shapesOf({ key, tone }, points, top) {
  return runsOf(points, key).flatMap((run) => {
    // The first point is doubled, so that a run of one is still drawn, as a dot.
    const line = [run[0], ...run].map((point) => `${point.x},${100 - (100 * point[key]) / top}`);
    const area = [`${run[0].x},100`, ...line, `${run.at(-1).x},100`];
    return [
      svg("polygon", { class: tone, points: area.join(" ") }),
      svg("polyline", { class: tone, points: line.join(" ") }),
    ];
  });
}

function plot({ title, format, lines: all }, points, start) {
  const lines = all.filter(({ key, isOptional }) => !isOptional || points.at(-1)[key] != null);
  const peakOf = ({ key }) => Math.max(0, ...points.map((point) => point[key] ?? 0));
  const top = roundUp(Math.max(1, ...lines.map(peakOf)));
  const reading = ({ key, label, tone }) =>
    el("span", "", el("b", `toned ${tone}`, format(points.at(-1)[key])), dim(` ${label}`));
  const peaks = lines.map((line) => `${line.label} ${format(peakOf(line))}`).join(", ");
  const drawing = svg(
    "svg",
    {
      viewBox: "0 0 100 100",
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `Peaks since ${clock(start)}: ${peaks}`,
    },
    ...lines.toReversed().flatMap((line) => shapesOf(line, points, top)),
  );
  return el(
    "section",
    "",
    el("h2", "", title),
    el("div", "heading", ...lines.map(reading), el("span", "scale", format(top))),
    drawing,
    el("div", "heading scale", el("span", "", clock(start)), el("span", "", "now")),
  );
}

function showPlots({ history, time }, period) {
  const knownS = Math.max(time - history[0].time, LEAST_SPAN_S);
  const spanS = period === "recent" ? Math.min(knownS, RECENT_SPAN_S) : knownS;
  const start = time - spanS;
  const points = history
    .filter((point) => point.time >= start)
    .map((point) => ({ ...point, x: (100 * (point.time - start)) / spanS }));
  show(byId("plots"), ...PLOTS.map((each) => plot(each, points, start)));
}
