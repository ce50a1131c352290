// A card for each job queue: its counts, its latest failures and its schedules.

const MOST_FAILURES = 5;

const FAILURE_COLUMNS = [
  { heading: "latest failures", cell: (job) => code(job.name) },
  { heading: "job", cell: (job) => job.id },
  { heading: "error", className: "text", cell: (job) => code(job.type ?? UNKNOWN) },
  { heading: "ended", cell: (job) => clock(job.time) },
];

const SCHEDULE_COLUMNS = [
  { heading: "schedule", cell: (each) => code(each.name) },
  { heading: "cron", className: "text", cell: (each) => [code(each.cron), ` ${each.timezone}`] },
  { heading: "next tick", cell: (each) => clock(each.next_tick) },
];

function queueFigures({ counts, count_limit: limit, oldest_wait_ms: waitMs }) {
  const figure = (value, label) => el("span", "", el("b", "", value), dim(` ${label}`));
  const counted = ([state, number]) => figure(amount(number) + (number < limit ? "" : "+"), state);
  const wait = waitMs != null && figure(duration(waitMs), "longest wait");
  return el("div", "figures", ...Object.entries(counts).map(counted), wait);
}

function queueCard(queue) {
  const { name, level, read_at: readAt, failures, schedules } = queue;
  const heading = el(
    "div",
    "heading",
    el("h2", "", "Job queue ", dim(name)),
    badge(level, level),
    dim(readAt ? `as of ${clock(readAt)}` : "not yet read"),
  );
  const card = el(
    "section",
    "",
    heading,
    queueFigures(queue),
    failures.length > 0 && table(FAILURE_COLUMNS, failures.slice(0, MOST_FAILURES), (j) => j.id),
    schedules.length > 0 && table(SCHEDULE_COLUMNS, schedules, (each) => each.name),
  );
  return keyed(name, card);
}

function showJobs({ jobs }) {
  show(byId("jobs"), ...jobs.map(queueCard));
}
