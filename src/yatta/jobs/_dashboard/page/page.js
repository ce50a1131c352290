// Shows the view that the address names, and keeps it up to date. This script comes last.

const POLL_MS = 2000;
const POLL_FACTOR = 20; // a view that is slow to make is asked for less often
const FETCH_TIMEOUT_MS = 30000;
const VIEWS = {
  handlers: { tab: "Handlers", draw: handlersView },
  failures: { tab: "Failures", draw: failuresView },
  jobs: { tab: "Jobs", draw: jobsView },
  system: { tab: "System", draw: systemView },
  job: { draw: jobView },
};

let isReadOnly = true;
let latest = null; // what the server last said of this view
let timer = null;
let asked = 0; // only the answer to the last request counts

function currentQuery() {
  const query = Object.fromEntries(new URLSearchParams(location.search));
  return { ...query, view: Object.hasOwn(VIEWS, query.view) ? query.view : "handlers" };
}

const addressOf = (query) => `?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;

function link(content, query) {
  const node = Object.assign(el("a", "", content), { href: addressOf(query) });
  node.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(query);
  };
  return node;
}

function go(query) {
  if (addressOf(query) !== location.search) history.pushState(null, "", addressOf(query));
  if (byId("view").contains(document.activeElement)) document.querySelector("main").focus();
  scrollTo(0, 0);
  enter();
}

function enter() {
  const query = currentQuery();
  const tabs = Object.entries(VIEWS).filter(([, { tab }]) => tab).map(([view, { tab }]) =>
    Object.assign(link(tab, { view }), { ariaCurrent: view === query.view ? "page" : null }),
  );
  show(byId("tabs"), ...tabs);
  document.title = `${VIEWS[query.view].tab ?? `Job ${query.id}`} · Yatta`;
  byId("filters-card").hidden = query.view !== "jobs";
  for (const name of FILTERS) byId("filters").elements[name].value = query[name] ?? "";
  selection.clear();
  latest = null;
  tell("quiet", "");
  show(byId("view"), el("p", "dim", "Loading."));
  refresh();
}

function render() {
  const query = currentQuery();
  if (latest) show(byId("view"), ...VIEWS[query.view].draw(latest, query).filter(Boolean));
}

function showProblem(error) {
  document.body.classList.toggle("lost", Boolean(error));
  byId("lost").hidden = !error;
  if (!error) return;
  const since = latest ? ` What you see is from ${clock(latest.time)}.` : "";
  show(byId("lost"), `${error instanceof Refusal ? error.message : "Lost contact with the dashboard."}${since}`);
  if (!latest) show(byId("view"));
}

async function refresh() {
  const [number, began] = [++asked, performance.now()];
  const signal = AbortSignal.timeout(FETCH_TIMEOUT_MS);
  clearTimeout(timer);
  const [data, error] = await request(currentQuery(), { signal }).then((data) => [data], (error) => [null, error]);
  if (number !== asked) return;
  const pauseMs = data ? Math.max(POLL_MS, POLL_FACTOR * (performance.now() - began)) : POLL_MS;
  timer = setTimeout(() => document.hidden || refresh(), pauseMs);
  showProblem(error);
  if (!data) return;
  [latest, isReadOnly] = [data, data.is_read_only];
  render();
}

for (const [id, view] of [["search", "job"], ["filters", "jobs"]]) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    go({ view, ...Object.fromEntries(new FormData(event.target)) });
  };
}
// A field applies as soon as it is left, so that an action goes by the filter that is shown.
byId("filters").onchange = () => byId("filters").requestSubmit();
document.onvisibilitychange = () => document.hidden || refresh();
onpopstate = enter;
enter();
