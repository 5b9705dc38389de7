// The operator's view of the spend. It shows no text of any prompt.

import { legend, stackedBars } from "./chart.js";
import { card, counted, empty, h, keepaliveTiles, meter, number, percent, sum, table, tiles, usd, words } from "./dom.js";
import { management } from "./management.js";

const COLOURS = 6;

export async function operatorView(view, api, guarded) {
  const state = { by: "team", days: 7 };
  const [totals, chart, lists, managed] = [h("div"), h("div"), h("div", { class: "pair" }), h("div", { class: "stack" })];

  const choice = (name, label, options) => h("label", {}, `${label} `,
    h("select", { id: name, onchange: guarded(({ target }) => draw(Object.assign(state, { [name]: target.value }))) },
      options.map(([value, text]) => h("option", { value, selected: value === state[name] }, text))));

  async function draw({ by, days }) {
    const timeline = await api(`admin/timeline?by=${by}&days=${days}`);
    const [spenders, causes] = await Promise.all(
      [by, "cause"].map((group) => api(`admin/report?by=${group}&since=${timeline[0].day}`)));
    const prompt = ["hit", "miss", "write"].map((kind) => sum(spenders, `cache_${kind}_tokens`));
    const [known, unknown] = [prompt[0] + prompt[1] + prompt[2], sum(spenders, "cache_unknown_tokens")];
    const requests = counted(sum(spenders, "requests"), "request") + (unknown ? `; ${counted(unknown, "token")} had no count` : "");
    const hitRate = ["Cache hit rate", percent(unknown && !known ? null : prompt[0] / (known || 1)), requests];
    const inTokens = sum(spenders, "unpriced_requests") && !sum(spenders, "cost_usd");
    totals.replaceChildren(inTokens ? tiles(
      ["Prompt tokens", number(known + unknown), `in ${counted(Number(days), "day")}`],
      ["Missed avoidably", number(sum(spenders, "avoidable_tokens")), "tokens"],
      hitRate,
      ["Output tokens", number(sum(spenders, "output_tokens")), "of models with no price"],
    ) : tiles(
      ["Spend", usd(sum(spenders, "cost_usd")), `in ${counted(Number(days), "day")}`],
      ["Avoidable misses", usd(sum(spenders, "avoidable_usd")), counted(sum(spenders, "avoidable_tokens"), "token")],
      hitRate,
      ["Saved by Permafrost", usd(sum(spenders, "proxy_saved_usd")), "an estimate, against going direct"],
      ...keepaliveTiles(...["replays", "cost_usd", "net_usd"].map((name) => sum(spenders, `keepalive_${name}`)))));
    chart.replaceChildren(...spendChart(timeline, spenders.map((row) => row[by]), chart.clientWidth));
    lists.replaceChildren(spenderTable(spenders, by), causeTable(causes));
  }

  const tools = h("div", { class: "tools" },
    choice("by", "By", [["team", "team"], ["developer", "developer"]]),
    choice("days", "Over", [7, 14, 30, 90].map((n) => [n, counted(n, "day")])));
  view.replaceChildren(totals, card("Spend over time", tools, chart), lists, managed);
  await Promise.all([draw(state), management(managed, api, guarded)]);
}

const tokens = (row) => ["hit", "miss", "write", "unknown"].reduce((n, kind) => n + row[`cache_${kind}_tokens`], row.output_tokens);
const named = (name) => name || "(none)";

function spendChart(timeline, names, width) {
  const shown = names.slice(0, names.length > COLOURS ? COLOURS - 1 : COLOURS);
  const series = shown.map((name, n) => [`series${n}`, named(name)]);
  if (names.length > shown.length) series.push([`series${COLOURS - 1}`, "Others"]);
  const bars = timeline.map(({ day, cost_usd }) => {
    const amounts = series.map(() => 0);
    for (const [name, cost] of Object.entries(cost_usd)) {
      const place = shown.findIndex((known) => known.toLowerCase() === name.toLowerCase());
      amounts[place < 0 ? amounts.length - 1 : place] += cost;
    }
    const tick = new Date(`${day}T12:00`).toLocaleDateString(undefined, { month: "short", day: "numeric" });
    const each = series.flatMap(([, name], n) => (amounts[n] ? [`${name} ${usd(amounts[n])}`] : []));
    return { tick, parts: series.map(([kind], n) => [kind, amounts[n]]), label: `${tick}: ${each.join(", ") || "nothing"}` };
  });
  const about = h("p", { class: "note", "aria-live": "polite" });
  const format = (amount) => `$${Number(amount.toPrecision(3)).toLocaleString("en-US", { maximumFractionDigits: 6 })}`;
  const choose = (n) => about.replaceChildren(bars[n].label);
  const chart = stackedBars({ name: "Spend by day", width: Math.max(320, width), format, choose, bars });
  return [chart.node, h("div", { class: "title" }, about, legend(series))];
}

function spenderTable(rows, by) {
  return card(`By ${by}`, null, rows.length ? table([
    [words(by), (row) => named(row[by])],
    ["Requests", (row) => number(row.requests), true],
    ["Hit rate", (row) => (row.requests ? percent(row.hit_rate) : "\u2013"), true],
    ["Spend", (row) => (row.unpriced_requests && !row.cost_usd ? counted(tokens(row), "token") : usd(row.cost_usd)), true],
  ], rows) : empty("Nothing was spent in this period."));
}

function causeTable(causes) {
  const [field, format] = sum(causes, "avoidable_usd") ? ["avoidable_usd", usd] : ["avoidable_tokens", (n) => counted(n, "token")];
  const rows = causes.filter((row) => row[field] > 0).sort((a, b) => b[field] - a[field]);
  return card("The dearest causes of misses", null, rows.length ? table([
    ["Cause", (row) => words(row.cause)],
    ["Share", (row) => meter(row[field] / sum(rows, field), "near")],
    ["Requests", (row) => number(row.requests), true],
    ["Cost", (row) => format(row[field]), true],
  ], rows) : empty("No miss was avoidable in this period."));
}
