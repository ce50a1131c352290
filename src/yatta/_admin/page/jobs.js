// A card for each job queue: its backlog, its latest failures and its schedules.

const MOST_FAILURES = 5;

const BACKLOG_COLUMNS = [
  { heading: "handler", cell: (each) => code(each.name) },
  { heading: "held", cell: heldBadge },
  { heading: "due", cell: (each) => count(each.due, "busy") },
  { heading: "trend", cell: trendOf },
  { heading: "longest wait", cell: (each) => optional(each.oldest_wait_ms, duration) },
  { heading: "not yet due", cell: (each) => count(each.scheduled) },
  { heading: "running", cell: (each) => count(each.running) },
];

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

function queueFigures({ counts, due, count_limit: limit, oldest_wait_ms: waitMs }) {
  const { waiting = 0, ...others } = counts;
  const counted = ([state, number]) => figure(amount(number) + (number < limit ? "" : "+"), state);
  return el(
    "div",
    "figures",
    figure(amount(due), "due"),
    figure(amount(waiting - due), "not yet due"),
    ...Object.entries(others).map(counted),
    waitMs != null && figure(duration(waitMs), "longest wait"),
  );
}

function queueCard(queue) {
  const { name, level, read_at: readAt, handlers, failures, schedules } = queue;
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
    handlers.length > 0 && table(BACKLOG_COLUMNS, handlers, (each) => each.name),
    failures.length > 0 && table(FAILURE_COLUMNS, failures.slice(0, MOST_FAILURES), (j) => j.id),
    schedules.length > 0 && table(SCHEDULE_COLUMNS, schedules, (each) => each.name),
    note("For every job, with its error and a way to retry it, run ", code("yatta jobs dashboard"), "."),
  );
  return keyed(name, card);
}

function showJobs({ jobs }) {
  show(byId("jobs"), ...jobs.map(queueCard));
}
