// The tables of pools, handlers and members. Every judgement in them is the server's.

const STATE_TONES = { serving: "ok", ready: "ok", starting: "quiet", mounting: "quiet" };
const SETTLED_MS = 1000; // a worker's other tasks are listed once they have run this long

const stateBadge = (state) => badge(STATE_TONES[state] ?? "warning", state);
const levelColumn = { heading: "verdict", cell: ({ level }) => badge(level, level) };

const POOL_COLUMNS = [
  {
    heading: "pool",
    cell: ({ name, role, subsystems }) => [
      code(name),
      note(role === "dedicated" ? role : subsystems.join(", ")),
    ],
  },
  levelColumn,
  { heading: "workers", cell: (pool) => amount(pool.workers) },
  { heading: "running", cell: (pool) => `${amount(pool.running)} of ${amount(pool.places)}` },
  { heading: "waiting", cell: (pool) => count(pool.queued) },
  { heading: "longest wait", cell: (pool) => optional(pool.oldest_queued_ms, duration) },
  { heading: "restarts", cell: (pool) => count(pool.restarts) },
];

function showPools({ pools }) {
  const render = () => table(POOL_COLUMNS, pools, (pool) => pool.name);
  show(byId("pools"), orElse(pools, "No pool is running.", render));
}

function handlerName({ name, last_timeout: timeout }, figures) {
  const { exceptions, refused, cancelled } = figures;
  const counts = Object.entries({ ...exceptions, refused, cancelled })
    .filter(([, number]) => number)
    .map(([what, number]) => `${what} (${amount(number)})`);
  const batches = figures.mean_batch ? [`batches of ${amount(figures.mean_batch)}`] : [];
  const remark = timeout && `Where it was when it timed out at ${clock(timeout.time)}.`;
  return [
    code(name),
    note(
      [...counts, ...batches].join(" · "),
      timeout && stackButton("Last timeout", name, remark, timeout.stack),
    ),
  ];
}

function handlerColumns(period) {
  // Only a handler that is in trouble now has colours, so an old failure does not look like one.
  const counted = (heading, key, tone) => ({
    heading,
    cell: (each) => count(each[period][key], each.level !== "ok" && tone),
  });
  const timed = (heading, key) => ({
    heading,
    cell: (each) => optional(each[period][key], duration),
  });
  return [
    { heading: "handler", cell: (each) => handlerName(each, each[period]) },
    levelColumn,
    counted("ok", "ok"),
    counted("raised", "raised", "critical"),
    counted("timed out", "timed_out", "critical"),
    counted("workers killed", "workers_killed", "critical"),
    counted("calls lost", "lost"),
    counted("shed", "shed", "warning"),
    timed("wait p95", "queue_p95_ms"),
    timed("run p95", "run_p95_ms"),
  ];
}

function showHandlers({ handlers }, period) {
  const render = () => table(handlerColumns(period), handlers, (each) => each.name);
  show(byId("handlers-period"), period === "recent" ? "in the last minute" : "since the start");
  show(byId("handlers"), orElse(handlers, "No calls yet.", render));
}

function tasksOf(member, worker) {
  const listed = worker.tasks.filter((task, index) => !index || task.age_ms >= SETTLED_MS);
  const lines = listed.map((task) => {
    const name = `${task.subsystem}.${task.handler}`;
    const target = { name, member: member.pid, worker: worker.id, id: task.id };
    return el("div", "", liveStackButton(code(name), target), dim(` ${duration(task.age_ms)}`));
  });
  const others = worker.running - listed.length;
  return listed.length ? [...lines, others > 0 && note(`and ${amount(others)} more`)] : dim("idle");
}

function workerState(worker) {
  const isBusy = worker.state === "ready" && worker.running;
  return isBusy ? badge("busy", "busy") : stateBadge(worker.state);
}

function memberCard(member) {
  const columns = [
    { heading: "worker", className: "narrow", cell: (worker) => code(worker.id) },
    { heading: "state", cell: workerState },
    { heading: "task", className: "wide", cell: (worker) => tasksOf(member, worker) },
    { heading: "pid", cell: (worker) => worker.pid ?? UNKNOWN },
    { heading: "memory", cell: (worker) => mebibytes(worker.memory_bytes) },
    { heading: "CPU", cell: (worker) => duration(worker.cpu_ms) },
  ];
  const render = () => table(columns, member.workers, (worker) => `${worker.id} ${worker.pid}`);
  const load = `${amount(member.active)} active · ${amount(member.queued)} waiting`;
  const heading = el(
    "div",
    "heading",
    el("h2", "", `Member ${member.pid}`),
    member.stale ? badge("critical", `${member.state}, stale`) : stateBadge(member.state),
    dim(`${load} · up ${duration(member.uptime_ms)}`),
  );
  const workers = orElse(member.workers, "No workers.", render);
  return keyed(member.pid, el("section", "member", heading, workers));
}

function showMembers({ members }) {
  show(byId("members"), ...members.map(memberCard));
}
