// The views of handlers, of failures, and of schedules, limits and hosts.

const card = (title, ...children) => keyed(title, el("section", "", el("h2", "", title), ...children));
const listLink = (content, filters) => link(content, { view: "jobs", ...filters });
const jobLink = (id, content = id) => link(content, { view: "job", id });

function stateCount(heading, state, tone) {
  const cell = (each) => {
    const number = count(each[heading], tone);
    return each[heading] ? listLink(number, { handler: each.name, state }) : number;
  };
  return { heading, cell };
}

function pauseButton(name, isPaused) {
  const [verb, action] = isPaused ? ["Resume", "resume"] : ["Pause", "pause"];
  const node = actionButton(verb, `${verb} ${name}`, () => act({ action, handler: name }));
  return node && keyed("pause", node);
}

function handlersView({ handlers, pauses }) {
  const columns = [
    { heading: "handler", cell: ({ name }) => listLink(code(name), { handler: name }) },
    { heading: "held", cell: heldBadge },
    stateCount("due", "waiting", "busy"),
    { heading: "trend", cell: trendOf },
    { heading: "longest wait", cell: (each) => optional(each.oldest_wait_ms, duration) },
    stateCount("scheduled", "waiting"),
    stateCount("running", "running"),
    stateCount("done", "done"),
    stateCount("failed", "failed", "critical"),
    stateCount("cancelled", "cancelled"),
    { heading: "", cell: (each) => pauseButton(each.name, each.held === "paused") },
  ];
  const total = (key) => handlers.reduce((sum, each) => sum + each[key], 0);
  const totals = ["due", "scheduled", "running", "failed"].map((key) => figure(amount(total(key)), key));
  const paused = pauses.map((name) => keyed(name, el("li", "actions", code(name), pauseButton(name, true))));
  const render = () => table(columns, handlers, (each) => each.name);
  return [
    card("Handlers", el("div", "figures", ...totals), orElse(handlers, "No jobs yet.", render)),
    pauses.length > 0 && card("Paused", el("ul", "", ...paused)),
  ];
}

function failuresView({ failures, time }) {
  const filtersOf = ({ name, type, state }) => ({ state, handler: name, error: type });
  const bulk = (action, each) =>
    actionButton(VERBS[action], `${VERBS[action]} all ${each.type} of ${each.name}`, () =>
      actOnAll(action, filtersOf(each)),
    );
  const columns = (...actions) => [
    { heading: "handler", className: "named", cell: (each) => code(each.name) },
    { heading: "jobs", cell: (each) => listLink(count(each.count, "critical"), filtersOf(each)) },
    {
      heading: "error",
      className: "wide",
      cell: (each) => [code(each.type), note(el("span", "message", each.newest?.error?.message))],
    },
    {
      heading: "newest",
      cell: ({ id, newest }) => jobLink(id, newest?.ended_at ? ago(newest.ended_at, time) : id),
    },
    { heading: "", cell: (each) => actions.flatMap((action) => [bulk(action, each), " "]) },
  ];
  const part = (title, state, empty, ...actions) => {
    const items = failures.filter((each) => each.state === state);
    const render = () => table(columns(...actions), items, (each) => `${each.name} ${each.type}`);
    return card(title, orElse(items, empty, render));
  };
  return [
    part("Failed for good", "failed", "No job has failed.", "retry", "delete"),
    part("Waiting for another attempt", "waiting", "None.", "cancel"),
  ];
}

const SCHEDULE_COLUMNS = [
  { heading: "schedule", cell: (each) => code(each.name) },
  { heading: "when", className: "text", cell: (each) => `${each.cron ?? UNKNOWN} (${each.timezone ?? UNKNOWN})` },
  { heading: "next tick", cell: (each) => (each.next_tick ? clock(each.next_tick) : UNKNOWN) },
  { heading: "last job", cell: (each) => (each.job_id ? jobLink(each.job_id) : UNKNOWN) },
  {
    heading: "",
    cell: ({ name, is_declared: isDeclared }) =>
      isDeclared
        ? actionButton("Run now", `Run ${name} now`, () => act({ action: "run", schedule: name }))
        : dim("not declared here"),
  },
];

const outOf = (used, most) => (most ? `${amount(used)} of ${amount(most)}` : amount(used));

const LIMIT_COLUMNS = [
  { heading: "limit", cell: (each) => [code(each.name), note(each.handlers.join(", "))] },
  { heading: "running", cell: (each) => outOf(each.now_running, each.running) },
  { heading: "in a group", cell: (each) => (each.ordered ? "in order" : optional(each.per_group, amount)) },
  {
    heading: "begun",
    cell: (each) => optional(each.rate, (rate) => (rate ? `${outOf(each.begun, rate)} in ${duration(each.per_ms)}` : UNKNOWN)),
  },
];

const HOST_COLUMNS = [
  { heading: "host", className: "narrow", cell: (each) => code(each.id) },
  { heading: "running", cell: (each) => count(each.running) },
  { heading: "handlers", className: "wide", cell: (each) => each.handlers.join(", ") || dim("none: it is stopping") },
];

function systemView({ schedules, limits, hosts }) {
  const part = (title, items, columns, empty) =>
    card(title, orElse(items, empty, () => table(columns, items, (each) => each.name ?? each.id)));
  return [
    part("Schedules", schedules, SCHEDULE_COLUMNS, "None."),
    part("Limits", limits, LIMIT_COLUMNS, "None."),
    part("Hosts", hosts, HOST_COLUMNS, "No host is running jobs."),
  ];
}
