// Builds and updates elements. A string is only ever inserted as text, so nothing that a user
// wrote can become markup.

const byId = (id) => document.getElementById(id);

// Children that are null, undefined or false are left out, so that `condition && child` works.
function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const badge = (tone, text) => el("span", `badge ${tone}`, text);
const dim = (...children) => el("span", "dim", ...children);
const note = (...children) => el("div", "note", ...children);

// A name is never cut short. If it must wrap, it does so after a dot or an underscore.
function code(name) {
  return el("span", "name", ...name.split(/(?<=[._])/).flatMap((part) => [part, el("wbr")]));
}

function button(content, label, onClick) {
  const node = el("button", "", content);
  node.setAttribute("aria-label", label);
  node.onclick = onClick;
  return node;
}

const orElse = (items, text, render) => (items.length ? render() : el("p", "dim", text));

// A count that is zero is dim, and a narrow table leaves it out.
function count(number, tone) {
  return el("span", number ? tone && `toned ${tone}` : "zero", amount(number ?? 0));
}

const optional = (value, format) => el("span", value == null ? "zero" : "", format(value));

const figure = (value, label) => el("span", "", el("b", "", value), dim(` ${label}`));

const HELD = { paused: "paused", "no host": "no host has it", limit: "at its limit", unique: "behind its key" };

// Why a handler's jobs do not begin.
function heldBadge({ held }) {
  return held ? badge(held === "limit" || held === "unique" ? "busy" : "warning", HELD[held]) : optional(null, amount);
}

// How the number of its due jobs is changing.
function trendOf({ due, trend }) {
  if (!due || trend == null) return optional(null, amount);
  if (Math.abs(trend) < 1) return dim("steady");
  const [tone, word] = trend > 0 ? ["warning", "growing"] : ["ok", "shrinking"];
  return el("span", `toned ${tone}`, `${word} by ${amount(Math.abs(trend))}/min`);
}

// `show` matches a node that has a key with the one that had it before, wherever that was.
function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

// A column is {heading, cell: (item) => content, className}. The first one names the row.
function table(columns, items, keyOf) {
  const cellOf = (item, { heading, cell, className }, index) => {
    const node = el(index ? "td" : "th", className, ...[cell(item)].flat());
    if (index) node.dataset.heading = heading; // a narrow table shows it beside the value
    return node;
  };
  const headings = columns.map(({ heading, className }) => el("th", className, heading));
  const rows = items.map((item) =>
    keyed(keyOf(item), el("tr", "", ...columns.map((column, i) => cellOf(item, column, i)))),
  );
  return el("table", "", el("thead", "", el("tr", "", ...headings)), el("tbody", "", ...rows));
}

// Gives `parent` these children by changing only what differs. So the focus, a selection and a
// scroll position all outlive an update.
function show(parent, ...children) {
  const wanted = el("div", "", ...children).childNodes;
  const pairs = pairUp([...parent.childNodes], [...wanted]);
  const kept = new Set(pairs.map(([old]) => old));
  for (const old of [...parent.childNodes]) if (!kept.has(old)) old.remove();
  pairs.forEach(([old, node], index) => {
    if (old) update(old, node);
    const next = parent.childNodes[index] ?? null;
    if (next !== old) parent.insertBefore(old ?? node, next);
  });
}

// Pairs each new node with the first old one that has the same key and tag, if one is left.
function pairUp(oldNodes, newNodes) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const unused = Map.groupBy(oldNodes, identity);
  return newNodes.map((node) => [unused.get(identity(node))?.shift(), node]);
}

function update(old, node) {
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = node.onclick;
  if (old.type === "checkbox") old.checked = node.checked;
  show(old, ...node.childNodes);
}
