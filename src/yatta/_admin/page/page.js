// Polls /status, and shows it. `WebPage` joins the scripts into one module, with this one last.

const POLL_MS = 1000;
const FETCH_TIMEOUT_MS = 5000;
const MOST_FINDINGS = 12;
const REPEATING_S = 15;

let latest = null; // the last status that arrived

async function fetchStatus(query = "") {
  const response = await fetch(`status${query}`, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
  return response.json();
}

function findingItem({ level, code, subject, text, since, task, stack }) {
  const item = el(
    "li",
    "",
    badge(level, level),
    el(
      "p",
      "",
      `${text} `,
      dim(`Since ${clock(since)}.`),
      task && liveStackButton("Live stack", task),
      stack && stackButton("Stack", subject, text, stack),
    ),
  );
  return keyed(`${code} ${subject}`, item);
}

function showVerdict({ level, summary, findings }, app) {
  byId("verdict").className = level;
  show(byId("summary"), summary);
  const others = findings.length - MOST_FINDINGS;
  const more = others > 0 && el("li", "", dim(`and ${amount(others)} more`));
  show(byId("findings"), ...findings.slice(0, MOST_FINDINGS).map(findingItem), more);
  document.title = `${level === "ok" ? "" : "(!) "}${app} · Yatta`;
}

function eventItem({ id, kind, level, subject, text, first, last, count, stack }, now) {
  const dates = last - first < 1 ? clock(first) : `${clock(first)} to ${clock(last)}`;
  const heading = el(
    "div",
    "heading",
    badge(level, words(kind)),
    count > 1 && el("b", "", `×${amount(count)}`),
    dim(`${dates} · ${ago(last, now)}`),
  );
  const opener = stack && stackButton("Stack", subject, `${dates}. ${text}`, stack);
  return keyed(id, el("li", "", heading, el("p", "", text, opener)));
}

function showTimeline({ timeline, incident_counts: counts, memory_kills: memoryKills, time }) {
  const incidents = Object.values(counts).reduce((sum, each) => sum + each, 0);
  const kills = memoryKills ? `, with ${plural(memoryKills, "memory kill")}` : "";
  const total = `${plural(incidents, "incident")} since the start${kills}`;
  show(byId("incident-count"), incidents > 0 && total);
  // Those that are still repeating keep their order, or they would change places at each update.
  const rank = ({ first, last, count }) => (count > 1 && time - last < REPEATING_S ? time + first : last);
  const events = timeline.toReversed().sort((one, other) => rank(other) - rank(one));
  show(byId("timeline"), ...events.map((event) => eventItem(event, time)));
}

function showService({ app, url, uptime_ms: uptimeMs, restart }) {
  const restarted = restart ? ` · restart ${restart.state} at ${clock(restart.time)}` : "";
  show(byId("service"), `${app}${url && ` on ${url}`} · up ${duration(uptimeMs)}${restarted}`);
}

function showFigures(status) {
  const period = byId("period").querySelector(":checked").value;
  showPlots(status, period);
  showHandlers(status, period);
}

function showStatus(status) {
  showService(status);
  showVerdict(status.verdict, status.app);
  showFigures(status);
  showPools(status);
  showJobs(status);
  showTimeline(status);
  showMembers(status);
}

function showContact(isLost) {
  document.body.classList.toggle("lost", isLost);
  byId("lost").hidden = !isLost;
  if (!isLost) return;
  const since = latest ? ` What you see is from ${clock(latest.time)}.` : "";
  show(byId("lost"), `Lost contact with the service.${since} Still trying.`);
  showVerdict({ level: "critical", summary: "No contact", findings: [] }, "No contact");
}

async function poll() {
  const status = await fetchStatus().catch(() => null);
  setTimeout(poll, POLL_MS);
  showContact(!status);
  if (!status) return;
  latest = status;
  showStatus(status);
}

byId("period").onchange = ({ target }) => {
  history.replaceState(null, "", `#${target.value}`);
  if (latest) showFigures(latest);
};
if (location.hash === "#overall") byId("period").querySelector("[value=overall]").checked = true;
poll();
