// Talks to the server, and asks the operator before anything that is hard to undo.

const FILTERS = ["state", "handler", "error", "group", "parent"];
const VERBS = { retry: "Retry", cancel: "Cancel", delete: "Delete" };
const WARNINGS = {
  retry: "Each gets fresh attempts. A workflow keeps the steps that are done.",
  cancel: "Running attempts are stopped, and so are a workflow's steps.",
  delete: "This cannot be undone. A workflow goes with all its steps.",
};

class Refusal extends Error {}

async function request(query, options = {}) {
  const headers = { "x-yatta-dashboard": "1" };
  const url = `?${new URLSearchParams({ ...query, json: 1 })}`;
  const response = await fetch(url, { headers, redirect: "error", ...options });
  if (!response.ok) throw new Refusal(await response.text());
  return response.json();
}

function tell(tone, text) {
  byId("outcome").className = tone;
  show(byId("outcome"), text);
}

async function act(order) {
  tell("busy", "Working.");
  try {
    const { message } = await request({}, { method: "POST", body: JSON.stringify(order) });
    tell("ok", message);
  } catch (error) {
    tell("critical", error instanceof Refusal ? error.message : "No answer. It may have happened.");
  }
  await refresh();
}

// Resolves to the form's values, or to null if the operator goes back.
function ask(title, remark, verb, ...fields) {
  const dialog = byId("ask");
  show(byId("ask-title"), title);
  show(byId("ask-note"), remark);
  show(byId("ask-yes"), verb);
  byId("ask-fields").replaceChildren(...fields);
  dialog.returnValue = "";
  dialog.showModal();
  if (!fields.length) byId("ask-no").focus();
  const values = () => Object.fromEntries(new FormData(dialog.querySelector("form")));
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue ? values() : null);
  });
}

const confirmed = (action, count, which = "") =>
  ask(`${VERBS[action]} ${plural(count, "job")}?`, which + WARNINGS[action], VERBS[action]);

async function actOnThese(action, ids) {
  if (!(await confirmed(action, ids.length))) return;
  selection.clear();
  await act({ action, ids });
}

async function actOnAll(action, filters) {
  tell("busy", "Counting.");
  try {
    const { count, steps, agreed } = await request({ ...filters, view: "count", action });
    const passed = steps ? `${plural(steps, "step")} will be passed over: ${action} the workflows. ` : "";
    const which = Object.entries(filters).map(([name, value]) => `${name} ${value}`).join(", ");
    tell("quiet", count ? "" : passed || `There is no job here to ${action}.`);
    if (!count || !(await confirmed(action, count, `Those with ${which}. ${passed}`))) return;
    await act({ action, filters, agreed });
  } catch (error) {
    tell("critical", error.message);
  }
}

async function sendEvent({ id, event }) {
  const field = (label, properties) =>
    el("label", "", label, Object.assign(el("input"), properties));
  const values = await ask(
    `Send an event to job ${id}`,
    "It is kept until the workflow asks for it.",
    "Send",
    field("Name", { name: "name", value: event, required: true }),
    field("Value, as JSON", { name: "value", placeholder: "null" }),
  );
  if (values) await act({ action: "send", id, ...values });
}

// A dashboard that is read-only has none.
function actionButton(text, label, onClick) {
  if (isReadOnly) return null;
  const node = button(text, label, onClick);
  node.className = "action";
  return keyed(label, node); // so that an update never turns the focused button into another
}
