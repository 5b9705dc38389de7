// Keys and budgets.

import { amount, budgetMeter, card, empty, h, table, unit, used, words } from "./dom.js";

const MOST_KEYS_SHOWN = 200;

export async function management(place, api, guarded) {
  const [keyList, budgetList] = [h("div"), h("div")];
  const secret = h("div", { class: "secret", id: "secret", role: "status", tabindex: -1, hidden: true });
  const filter = h("input", { type: "search", "aria-label": "Find a key", placeholder: "Find", oninput: () => drawKeys() });
  let keys = [];

  async function change(route, body) {
    const result = await api(`admin/${route}`, body);
    if (result.key) {
      secret.replaceChildren(`The key for ${result.developer}. It cannot be shown again: `, h("code", {}, result.key));
      secret.hidden = false;
    }
    await load();
    if (result.key) secret.focus();
    if (result.unconfirmed) throw new Error(result.unconfirmed);
  }

  const action = (text, subject, question, route, body = {}) =>
    h("button", { type: "button", "aria-label": `${text} ${subject}`, onclick: guarded(async ({ target }) => {
      if (!confirm(question)) return;
      const list = target.closest(".scroll").parentNode;
      await change(route, body);
      if (document.activeElement === document.body) list.firstChild.focus();
    }) }, text);

  const form = (id, submit, route, ...fields) =>
    h("form", { id, class: "fields", onsubmit: guarded(async (event) => {
      event.preventDefault();
      await change(route, Object.fromEntries([...new FormData(event.target)].filter(([, value]) => value.trim())));
      event.target.reset();
    }) }, fields, h("button", { class: "primary" }, submit));

  function drawKeys() {
    const wanted = filter.value.toLowerCase();
    const found = keys.filter((key) => `${key.developer} ${key.team} ${key.id}`.toLowerCase().includes(wanted));
    keyList.replaceChildren(found.length ? table([
      ["Developer", (key) => key.developer],
      ["Team", (key) => key.team],
      ["Id", (key) => h("code", {}, key.id)],
      ["Status", (key) => h("span", { class: `status ${key.status}` }, key.status)],
      ["Last day", (key) => key.expires],
      ["Actions", (key) => key.source === "config" ? "in the config" : key.status !== "revoked" && [
        key.kind === "issued" && key.source !== "sign-in" && action("Rotate", key.id, `Give ${key.developer} a new secret? The old one works for 24 hours more.`, `keys/${key.id}/rotate`),
        action("Revoke", key.id, `Revoke this key of ${key.developer}, for good?`, `keys/${key.id}/revoke`),
      ], true],
    ], found.slice(-MOST_KEYS_SHOWN).reverse()) : empty("There are no such keys."));
    if (found.length > MOST_KEYS_SHOWN) keyList.append(empty(`These are the newest ${MOST_KEYS_SHOWN} of ${found.length}.`));
  }

  async function load() {
    let budgets;
    [keys, budgets] = await Promise.all([api("admin/keys"), api("admin/budgets")]);
    drawKeys();
    const whose = (budget) => `${words(budget.scope)} ${budget.name}`.trim();
    budgetList.replaceChildren(budgets.length ? table([
      ["Of", whose],
      ["Period", (budget) => budget.period],
      ["Used", budgetMeter],
      ["Spent", (budget) => amount(budget, "spent"), true],
      ["Limit", (budget) => amount(budget, "limit"), true],
      ["Actions", (budget) => {
        const subject = `the ${budget.period} ${unit(budget) === "usd" ? "" : "token "}budget of ${whose(budget)}`;
        const body = { scope: budget.scope, name: budget.name || null, [`${budget.period}_${unit(budget)}`]: null };
        return action("Lift", subject, `Lift ${subject}?`, "budgets", body);
      }, true],
    ], budgets.sort((a, b) => used(b) - used(a))) : empty("No budget is set."));
  }

  const field = (label, name, more = {}) => h("label", {}, label, h("input", { name, autocomplete: "off", ...more }));
  const amounts = () => ["daily", "monthly"].flatMap((period) => [
    field(`${words(period)} budget, $`, `${period}_usd`, { type: "number", min: 0, step: "any" }),
    field(`${words(period)} budget, in tokens`, `${period}_tokens`, { type: "number", min: 0 })]);
  const scope = h("label", {}, "For", h("select", { name: "scope" },
    ["developer", "team", "organisation"].map((name) => h("option", {}, name))));
  place.replaceChildren(
    card("Keys", filter, keyList, secret,
      form("add-key", "Issue a key", "keys", field("Developer", "developer", { required: true }), field("Team", "team"), ...amounts())),
    card("Budgets", null, budgetList, form("set-budget", "Set the budget", "budgets", scope, field("Name", "name"), ...amounts())));
  await load();
}
