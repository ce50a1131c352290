// The list of jobs, with its selection.

const JOB_TONES = { running: "busy", done: "ok", failed: "critical" };
const selection = new Set(); // of ids. It outlives updates, and ends with the view

const stateBadge = ({ state }) => badge(JOB_TONES[state] ?? "quiet", state);

function progressOf({ progress }) {
  if (!progress) return null;
  const [done, total] = progress;
  const bar = total > 0 && Object.assign(el("progress"), { max: total, value: done, ariaHidden: true });
  return el("span", "", bar, outOf(done, total));
}

function errorOf({ error }) {
  return error && el("span", "toned critical message", `${error.type_name}: ${error.message}`);
}

function waitOf(job, now) {
  if (job.state !== "waiting") return null;
  const until = job.run_at > now ? `until ${clock(job.run_at)}` : "";
  return job.waits_for || until ? dim(job.waits_for ? `for ${job.waits_for} ` : "", until) : null;
}

function checkbox(label, ids, caption) {
  const checked = ids.length > 0 && ids.every((id) => selection.has(id));
  const input = Object.assign(el("input"), { type: "checkbox", checked, ariaLabel: label });
  input.onclick = () => {
    for (const id of ids) selection[checked ? "delete" : "add"](id);
    render();
  };
  return isReadOnly ? null : el("label", "choice", input, caption);
}

function bulkButtons(filters) {
  const ids = [...selection];
  if (!ids.length && !Object.keys(filters).length) return [];
  const what = ids.length ? `${amount(ids.length)} selected` : "all that match";
  const apply = (action) => (ids.length ? actOnThese(action, ids) : actOnAll(action, filters));
  return Object.entries(VERBS).map(([action, verb]) =>
    actionButton(`${verb} ${what}`, `${verb} ${what}`, () => apply(action)),
  );
}

function jobsView({ jobs, has_more: hasMore, time }, query) {
  const filters = Object.fromEntries(FILTERS.filter((key) => query[key]).map((key) => [key, query[key]]));
  const columns = [
    {
      heading: "job",
      className: "narrow",
      cell: ({ id }) => [checkbox(`Select job ${id}`, [id]), jobLink(id)],
    },
    { heading: "state", cell: stateBadge },
    {
      heading: "call",
      className: "wide",
      cell: (job) => [
        code(job.name),
        dim(el("span", "name", job.arguments)),
        el("div", "", errorOf(job), " ", waitOf(job, time), " ", progressOf(job)),
      ],
    },
    { heading: "group", className: "named", cell: (job) => optional(job.group, (group) => group ?? UNKNOWN) },
    { heading: "attempts", cell: (job) => count(job.attempt) },
    { heading: "ended", cell: (job) => optional(job.ended_at, (at) => (at ? ago(at, time) : UNKNOWN)) },
  ];
  const all = checkbox("Select this page", jobs.map((job) => job.id), "This page");
  const pages = [
    query.after && listLink("Newest", filters),
    hasMore && listLink("Older", { ...filters, after: jobs.at(-1).id }),
  ];
  return [
    card(
      "Jobs",
      el("div", "actions", all, ...bulkButtons(filters)),
      orElse(jobs, "No job matches.", () => table(columns, jobs, (job) => job.id)),
      el("nav", "", ...pages),
    ),
  ];
}
