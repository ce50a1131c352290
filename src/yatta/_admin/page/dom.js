// DOM and formatting helpers. Strings are only ever inserted as text, so nothing that a user wrote
// can become markup.

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

function el(tag, className, content = "") {
  const node = document.createElement(tag);
  if (className) node.className = className;
  if (Array.isArray(content)) node.append(...content.filter(Boolean));
  else node.textContent = content;
  return node;
}

const badge = (tone, text) => el("span", `badge ${tone}`, text);
const dim = (text) => el("span", "dim", text);

function nameOf({ subsystem, handler }) {
  const node = el("span", "name", `${subsystem}.${handler}`);
  node.title = node.textContent;
  return node;
}

// `columns` maps each heading to the class of its cells.
function table(columns, rows, ifEmpty) {
  if (!rows.length) return el("p", "dim", ifEmpty);
  const classes = Object.values(columns);
  const line = (tag, cells) =>
    el("tr", "", cells.map((cell, i) => el(tag, classes[i], cell instanceof Node ? [cell] : cell ?? "–")));
  return el("table", "", [line("th", Object.keys(columns)), ...rows.map((row) => line("td", row))]);
}

// Changes only what differs, so that a selection or a scroll position outlives an update.
function show(parent, nodes) {
  nodes.forEach((node, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(node);
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else show(old, [...node.childNodes]);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function amount(n) {
  return n.toLocaleString("en", { maximumFractionDigits: n < 10 ? 1 : 0 });
}

const plural = (n, noun) => `${amount(n)} ${noun}${n === 1 ? "" : "s"}`;

function duration(ms) {
  if (ms == null) return "–";
  for (const [unit, size] of [["d", 864e5], ["h", 36e5], ["min", 6e4], ["s", 1e3]]) {
    if (ms >= size) return `${amount(ms / size)} ${unit}`;
  }
  return ms > 0 && ms < 0.1 ? "<0.1 ms" : `${amount(ms)} ms`;
}
