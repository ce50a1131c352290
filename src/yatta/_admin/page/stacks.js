// A stack opens in a dialog, where it holds still whatever happens on the page behind it.

const dialog = byId("stack");
let openings = 0; // so that a late answer cannot replace a stack that was opened since

byId("stack-close").onclick = () => dialog.close();

function openStack(title, remark, stack) {
  openings += 1;
  byId("stack-title").textContent = title;
  byId("stack-note").textContent = remark;
  byId("stack-text").textContent = stack ?? "";
  if (!dialog.open) dialog.showModal();
}

function describeDeadline(remainingMs) {
  if (remainingMs == null) return "It has no deadline.";
  return remainingMs < 0 ? "It is past its deadline." : `It had ${duration(remainingMs)} left.`;
}

// Returns a remark, and the stack if there is one.
async function fetchLiveStack({ member: pid, worker: workerId, id }) {
  const status = await fetchStatus("?stacks=1");
  const member = status.members.find((each) => each.pid === pid);
  const workers = member?.workers.filter((each) => each.id === workerId) ?? [];
  const task = workers.flatMap((each) => each.tasks).find((each) => each.id === id);
  if (!task) return ["It has ended."];
  const age = `At ${clock(status.time)} it had run for ${duration(task.age_ms)}`;
  const remark = `${age}, on ${workerId} of member ${pid}. ${describeDeadline(task.remaining_ms)}`;
  return task.stack ? [remark, task.stack] : [`${remark} It gave no stack.`];
}

async function openLiveStack(task) {
  openStack(task.name, "Asking its worker…");
  const opening = openings;
  const [remark, stack] = await fetchLiveStack(task).catch(() => ["The service did not answer."]);
  if (dialog.open && opening === openings) openStack(task.name, remark, stack);
}

// `task` is {name, member, worker, id}.
function liveStackButton(content, task) {
  return button(content, `Live stack of ${task.name}`, () => openLiveStack(task));
}

function stackButton(text, title, remark, stack) {
  return button(text, `${text}: ${title}`, () => openStack(title, remark, stack));
}
