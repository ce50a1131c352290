// One job: its arguments, its attempts, and if it is a workflow, its steps.

function jobButtons(job) {
  const { id, state } = job;
  const one = (action) => actionButton(VERBS[action], `${VERBS[action]} this job`, () => actOnThese(action, [id]));
  const retry = (text, accepts) =>
    actionButton(text, `${text} this job`, () => act({ action: "retry", id, accept_changes: accepts }));
  if (!job.ended_at) {
    return [job.is_workflow && actionButton("Send an event", "Send an event", () => sendEvent(job)), one("cancel")];
  }
  if (job.parent_id) return [];
  const hasChanged = job.error?.type_name === "WorkflowChanged";
  return [
    state !== "done" && retry("Retry", false),
    hasChanged && retry("Accept the changes and retry", true),
    one("delete"),
  ];
}

function facts(job, now) {
  const entries = {
    handler: listLink(code(job.name), { handler: job.name }),
    "step of": job.parent_id && jobLink(job.parent_id),
    "follows the failure of": job.failed_id && jobLink(job.failed_id),
    group: job.group && listLink(job.group, { group: job.group }),
    waiting: waitOf(job, now),
    progress: progressOf(job),
    priority: job.priority && String(job.priority),
    "attempts left": !job.ended_at && String(job.attempts_left),
    enqueued: clock(job.enqueued_at),
    ended: job.ended_at && `${clock(job.ended_at)} (${ago(job.ended_at, now)})`,
  };
  const items = Object.entries(entries).filter(([, value]) => value);
  return el("dl", "", ...items.map(([name, value]) => keyed(name, el("div", "", el("dt", "", name), el("dd", "", value)))));
}

function text(value) {
  return Object.assign(el("pre", "", value), { tabIndex: 0 }); // so that the keyboard can scroll it
}

function tree(parent, now) {
  const hidden = (parent.progress?.[1] ?? 0) - parent.steps.length;
  const items = parent.steps.map((step) => {
    const line = el(
      "div",
      "",
      stateBadge(step),
      jobLink(step.id, code(step.name)),
      dim(el("span", "name", step.arguments)),
      progressOf(step),
      waitOf(step, now),
      step.state !== "done" && errorOf(step),
    );
    return keyed(step.id, el("li", "", line, step.is_workflow && tree(step, now)));
  });
  const more = hidden > 0 && el("li", "", listLink(`and ${amount(hidden)} more`, { parent: parent.id }));
  return el("ol", "tree", ...items, more);
}

function attemptItem({ began_at: beganAt, ended_at: endedAt, worker_id: worker, error }) {
  const [tone, outcome] = error ? ["critical", "failed"] : endedAt ? ["ok", "done"] : ["busy", "running"];
  const took = endedAt ? `, for ${duration((endedAt - beganAt) * 1000)}` : "";
  const heading = el("p", "", badge(tone, outcome), dim(` ${clock(beganAt)}${worker ? ` on ${worker}` : ""}${took}`));
  const why = error && [el("p", "", errorOf({ error })), text(error.traceback)];
  return keyed(beganAt, el("li", "", heading, ...(why || [])));
}

function jobView({ job, time }) {
  const heading = el("div", "heading", el("h2", "", `Job ${job.id}`), stateBadge(job), el("div", "actions", ...jobButtons(job)));
  const attempts = job.attempts.toReversed().map(attemptItem);
  return [
    keyed("job", el("section", "", heading, facts(job, time))),
    job.steps.length > 0 && card("Steps", tree(job, time)),
    card("Arguments", text(job.args ?? job.arguments), job.kwargs && text(job.kwargs)),
    job.result && card("Result", text(job.result)),
    job.unstored && card("Result", el("p", "", `It could not be stored: ${job.unstored}.`)),
    attempts.length > 0 && card("Attempts, latest first", el("ol", "attempts", ...attempts)),
  ];
}
