// Polls /status, and shows it.

const POLL_MS = 1000;
const FETCH_TIMEOUT_MS = 4000;
const LONG_TASK_MS = 10_000;
const RECENT_S = 300;
const MOST_TASKS = 5;
const MOST_FAILING = 0.1;
const OUTCOMES = { ok: "", error: "warn", timeout: "warn", crash: "bad", cancelled: "", refused: "warn" };
const TONES = { serving: "good", ready: "good", starting: "quiet", mounting: "quiet", dying: "bad" };

const toneOf = (state) => TONES[state] ?? "warn";
const isLong = (task) => task.age_ms >= LONG_TASK_MS;
const isUnready = (member) => member.state === "serving" && member.unready;
const ageOf = (task) => el("span", isLong(task) ? "toned warn" : "", duration(task.age_ms));

function tasksOf(status) {
  return status.members
    .flatMap((member) => member.workers.flatMap((worker) => worker.tasks.map((task) => ({ ...task, member, worker }))))
    .sort((a, b) => b.age_ms - a.age_ms);
}

function showVerdict(status) {
  const count = (items, test) => items.filter(test).length;
  const stale = count(status.members, (each) => each.stale);
  const unready = count(status.members, isUnready);
  const recent = count(status.incidents, (each) => status.time - each.time < RECENT_S);
  const long = count(tasksOf(status), isLong);
  const failing = failingShare();
  const noneServing = status.state === "serving" && !status.members.some((each) => each.state === "serving");
  const findings = [
    status.state !== "serving" && badge(toneOf(status.state), `The service is ${status.state}`),
    noneServing && badge("bad", "No member is serving"),
    stale && badge("bad", `${plural(stale, "member")} not answering`),
    unready && badge("bad", `${plural(unready, "member")} not ready`),
    failing > MOST_FAILING && badge("bad", `${amount(failing * 100)}% of calls failing`),
    recent && badge("bad", `${plural(recent, "incident")} in ${duration(RECENT_S * 1000)}`),
    long && badge("warn", `${plural(long, "task")} running over ${duration(LONG_TASK_MS)}`),
  ].filter(Boolean);
  show(byId("verdict"), findings.length ? findings : [badge("good", "All is well")]);
  document.title = `${findings.length ? "(!) " : ""}${status.app} · Yatta`;
}

function workerRow(worker) {
  const [task] = worker.tasks;
  const busy = worker.state === "ready" && task;
  const others = worker.running > 1 && dim(` +${worker.running - 1}`);
  return [
    el("span", "name", worker.id),
    busy ? badge(isLong(task) ? "warn" : "busy", "busy") : badge(toneOf(worker.state), worker.state),
    task ? el("span", "", [nameOf(task), others]) : dim("idle"),
    task ? ageOf(task) : "",
    worker.pid,
    worker.memory_bytes && `${amount(worker.memory_bytes / 2 ** 20)} MiB`,
    duration(worker.cpu_ms),
    el("span", worker.restarts ? "toned warn" : "dim", worker.restarts),
  ];
}

function memberCard(member) {
  const columns = { worker: "left", state: "left", task: "left wide", age: "", pid: "", memory: "", CPU: "", restarts: "" };
  const silence = member.stack
    ? `Its loop has been blocked for at least ${duration(member.silent_ms)}, here:`
    : `It has not answered for ${duration(member.silent_ms)}. This is its last report.`;
  return el("section", `member ${member.stale || isUnready(member) ? "bad" : toneOf(member.state)}`, [
    el("div", "heading", [
      el("h2", "", `Member ${member.pid}`),
      member.stale ? badge("bad", `${member.state}, stale`) : badge(toneOf(member.state), member.state),
      dim(`${amount(member.active)} active · ${amount(member.queued)} queued · up ${duration(member.uptime_ms)}`),
    ]),
    isUnready(member) && el("p", "toned", `Not ready: ${member.unready}.`),
    member.stale && el("p", "toned", silence),
    member.stack && el("pre", "", member.stack),
    el("div", "scrolls", [table(columns, member.workers.map(workerRow), "No workers.")]),
  ]);
}

function showTasks(status) {
  const rows = tasksOf(status).slice(0, MOST_TASKS).map((task) =>
    [nameOf(task), el("span", "name", task.worker.id), task.member.pid, ageOf(task)]);
  show(byId("tasks"), [table({ task: "left wide", worker: "left", member: "", age: "" }, rows, "Nothing is running.")]);
}

// Shows the bound of the bucket that holds the 95th percentile. It does not interpolate, because
// the histogram may hold only one call.
function p95Bound({ buckets, count }, bounds) {
  if (!count) return null;
  const bound = bounds[buckets.findIndex((each) => each >= 0.95 * count)];
  if (!bound) return `> ${duration(bounds.at(-1))}`;
  return `≤ ${bound < 1 ? `${bound} ms` : duration(bound)}`;
}

function showHandlers({ handlers, bounds_ms }) {
  const outcomes = Object.entries(OUTCOMES);
  const columns = { handler: "left wide", ...Object.fromEntries(outcomes.map(([name]) => [name, ""])), "queue p95": "", "run p95": "" };
  const cell = (count, tone) => el("span", count ? tone && `toned ${tone}` : "dim", amount(count));
  const rows = handlers.map((each) => [
    nameOf(each),
    ...outcomes.map(([name, tone]) => cell(each.outcomes[name], tone)),
    ...[each.queue_time, each.run_time].map((times) => p95Bound(times, bounds_ms)),
  ]);
  show(byId("handlers"), [table(columns, rows, "No calls yet.")]);
}

function incidentEntry(incident) {
  const when = new Date(incident.time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  return el("details", incident.stack ? "has-stack" : "", [
    el("summary", "", [
      el("div", "heading", [
        badge("bad", incident.kind.replace("_", " ")),
        el("span", "ago"),
        dim(`${when} · member ${incident.member}`),
        el("span", "toggle"),
      ]),
      el("p", "", incident.cause),
    ]),
    incident.stack && el("pre", "", incident.stack),
  ]);
}

// An entry is built once, so that a stack which is being read stays open.
let entries = new Map();

function showIncidents({ incidents, incident_counts, time }) {
  const list = byId("incidents");
  const current = new Map();
  if (!entries.size) list.replaceChildren();
  let later = null;
  for (const incident of incidents.toReversed()) {
    const key = `${incident.member} ${incident.worker_id} ${incident.time}`;
    const entry = entries.get(key) ?? incidentEntry(incident);
    if (!entry.isConnected) {
      if (later) later.after(entry);
      else list.prepend(entry);
    }
    entry.querySelector(".ago").textContent = `${duration(Math.max(time - incident.time, 1) * 1000)} ago`;
    current.set(key, (later = entry));
  }
  for (const [key, entry] of entries) if (!current.has(key)) entry.remove();
  if (!entries.size) list.querySelector(".has-stack")?.setAttribute("open", "");
  if (!current.size) list.replaceChildren(el("p", "dim", "None."));
  entries = current;
  const total = sum(Object.values(incident_counts));
  byId("incident-count").textContent = total > current.size ? `the latest ${current.size} of ${amount(total)}` : total || "";
}

function showStatus(status) {
  byId("service").textContent = `${status.app} on ${status.url} · up ${duration(status.uptime_ms)}`;
  showPlots(status);
  showVerdict(status);
  show(byId("members"), status.members.map(memberCard));
  showTasks(status);
  showHandlers(status);
  showIncidents(status);
}

let lastResponseAt = null;

function showContact(lost) {
  document.body.classList.toggle("lost", lost);
  byId("lost").hidden = !lost;
  if (!lost) return;
  const since = lastResponseAt ? ` What you see is from ${lastResponseAt.toLocaleTimeString()}.` : "";
  show(byId("lost"), [new Text(`Lost contact with the service.${since} Still trying.`)]);
  show(byId("verdict"), [badge("bad", "No contact")]);
  document.title = "(!) No contact · Yatta";
}

async function poll() {
  try {
    const response = await fetch("status", { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
    showStatus(await response.json());
    lastResponseAt = new Date();
    showContact(false);
  } catch (error) {
    console.warn(error);
    showContact(true);
  }
  setTimeout(poll, POLL_MS);
}

poll();
