// Builds elements. A child that is a string is always text: nothing here parses markup.

const SVG = "http://www.w3.org/2000/svg";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(SVG, tag), attributes, children);

export function usd(amount) {
  const digits = amount && Math.abs(amount) < 1 && Math.round(amount * 100) / 100 !== amount ? 4 : 2;
  const options = { style: "currency", currency: "USD", minimumFractionDigits: digits };
  return amount.toLocaleString("en-US", options);
}

export const number = (count) => count.toLocaleString("en-US");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const compact = (count) => count.toLocaleString("en-US", { notation: "compact" });
export const percent = (share) => (share === null ? "unknown" : `${(100 * share).toFixed(1)}%`);
export const words = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
export const sum = (rows, field) => rows.reduce((total, row) => total + row[field], 0);

export function when(seconds) {
  const options = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hour12: false };
  return new Date(1000 * seconds).toLocaleString(undefined, options);
}

export const card = (title, tools, ...children) =>
  h("section", { class: "card" }, h("div", { class: "title" }, h("h2", {}, title), tools), ...children);

export const empty = (text) => h("p", { class: "empty" }, text);

export const tiles = (...figures) =>
  h("dl", { class: "tiles" }, figures.map(([name, value, note]) =>
    h("div", { class: "card" }, h("dt", {}, name), h("dd", {}, value), h("dd", { class: "note" }, note))));

// A column is [heading, row => cell, whether it holds figures].
export const keepaliveTiles = (replays, cost, net) =>
  (replays ? [["Keepalive's net gain", usd(net), `at most; ${counted(replays, "replay")} cost ${usd(cost)}`]] : []);

export function table(columns, rows) {
  const kind = (column) => ({ class: column[2] ? "figure" : null });
  return h("div", { class: "scroll", tabindex: 0 }, h("table", {},
    h("thead", {}, h("tr", {}, columns.map((c) => h("th", { scope: "col", ...kind(c) }, c[0])))),
    h("tbody", {}, rows.map((row) => h("tr", {}, columns.map((c) => h("td", kind(c), c[1](row))))))));
}

export function meter(share, kind = "") {
  const bar = h("span", { class: kind });
  bar.style.width = `${100 * Math.min(1, share)}%`;
  return h("span", { class: "meter", "aria-hidden": "true" }, bar);
}

export const unit = (budget) => ("limit_tokens" in budget ? "tokens" : "usd");
const figure = (budget, name) => budget[`${name}_${unit(budget)}`];
export const amount = (budget, name) => (unit(budget) === "usd" ? usd(figure(budget, name)) : counted(figure(budget, name), "token"));
export const used = (budget) => (figure(budget, "limit") ? figure(budget, "spent") / figure(budget, "limit") : 1);

export function budgetMeter(budget) {
  const share = used(budget);
  return meter(share, share >= 1 ? "full" : budget.warning ? "near" : "");
}
