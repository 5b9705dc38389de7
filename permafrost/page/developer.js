// A developer's spend, sessions and turns.

import { legend, stackedBars } from "./chart.js";
import { amount, budgetMeter, card, compact, counted, empty, h, keepaliveTiles, meter, number, percent, sum, tiles, usd, when, words } from "./dom.js";

export async function developerView(view, api, guarded, stats) {
  const sessions = await api("sessions");
  const detail = h("section", { class: "card", id: "session" });
  const buttons = sessions.map((session) =>
    h("button", { type: "button", onclick: guarded(() => open(session)) },
      h("strong", {}, session.session || "(no session)"),
      h("span", { class: "figure" }, session.cost_usd ? usd(session.cost_usd) : counted(session.tokens, "token")),
      h("small", {}, `${when(session.last)} \u00b7 ${counted(session.requests, "turn")}`,
        session.keepalive_replays ? ` \u00b7 ${counted(session.keepalive_replays, "replay")}` : ""),
      h("small", { class: `figure ${session.avoidable_tokens ? "warning" : ""}` },
        session.hit_rate === null ? "hit rate unknown" : `${session.avoidable_tokens ? "\u25bc " : ""}${percent(session.hit_rate)} hit`),
      meter(session.hit_rate)));

  let opened = null;
  async function open(session) {
    opened = session;
    buttons.forEach((button, n) => button.setAttribute("aria-current", sessions[n] === session));
    const turns = await api(`turns?session=${encodeURIComponent(session.session)}`);
    if (opened === session && turns.length) showTurns(detail, session, turns);
  }

  const count = `in ${counted(sessions.length, "session")}`;
  const unknown = stats.cache_unknown_tokens ? `; ${counted(stats.cache_unknown_tokens, "token")} had no count` : "";
  const hitRate = ["Cache hit rate", stats.requests ? percent(stats.hit_rate) : "\u2013", `since the service started${unknown}`];
  const wait = (cache) => (stats.first_token[cache] ? `${stats.first_token[cache].median_s.toFixed(2)} s` : "\u2013");
  const inTokens = sessions.length && !sum(sessions, "cost_usd");
  view.replaceChildren(
    inTokens ? tiles(
      ["Tokens", number(sum(sessions, "tokens")), count],
      ["Missed avoidably", number(sum(sessions, "avoidable_tokens")), count],
      hitRate,
      stats.hit_rate === null ? ["First token", wait("unknown"), "the median"] : ["First token on a hit", wait("hit"), `and ${wait("miss")} on a miss`],
    ) : tiles(
      ["Spend", usd(sum(sessions, "cost_usd")), count],
      ["Avoidable misses", usd(sum(sessions, "avoidable_usd")), count],
      hitRate,
      ["Saved by Permafrost", usd(stats.proxy_saved_usd), `an estimate; the cache saved ${usd(stats.saved_usd)}`],
      ...keepaliveTiles(stats.keepalive.fires, stats.keepalive.cost_usd, stats.keepalive.net_usd)),
    ...(stats.count_advice ? [card("Cached counts", null, empty(stats.count_advice))] : []),
    budgets(stats),
    sessions.length
      ? h("div", { class: "split" }, card("Sessions", null, h("nav", { class: "sessions", "aria-label": "Sessions" }, buttons)), detail)
      : card("Sessions", null, empty("Nothing has been booked to this key yet. Run permafrost wrap, and come back.")));
  if (sessions.length) await open(sessions[0]);
}

function budgets({ budgets, payer }) {
  const none = payer === "own" ? "This service did not issue that key, so it is taken for your own, and no budget applies." : "No budget applies to you.";
  return card("Budgets", null, budgets.length
    ? h("div", { class: "budgets" }, budgets.map((budget) => h("div", {},
      h("strong", {}, `${budget.scope === "developer" ? "Your" : `Your ${budget.scope}'s`} ${budget.period} budget`),
      h("span", { class: "figure" }, `${amount(budget, "spent")} of ${amount(budget, "limit")}`),
      budgetMeter(budget),
      h("small", {}, `Resets ${when(Date.parse(budget.resets) / 1000)}`))))
    : empty(none));
}

function showTurns(detail, session, turns) {
  const about = h("div", { class: "about", "aria-live": "polite" });
  const breaks = turns.flatMap((turn, n) => (turn.avoidable ? [n] : []));
  const chart = stackedBars({
    name: "Prompt tokens, turn by turn",
    width: Math.max(320, detail.clientWidth - 42),
    format: compact,
    chosen: breaks.at(-1),
    choose: (n) => about.replaceChildren(...aboutTurn(turns[n], n)),
    bars: turns.map((turn, n) => ({
      tick: n + 1,
      flagged: turn.avoidable,
      label: `Turn ${n + 1}: ${counts(turn)}${turn.cause && `. ${words(turn.cause)}`}`,
      parts: [
        ["hit", turn.hit],
        ["miss", Math.max(0, turn.miss + turn.write - turn.avoidable_tokens)],
        ["lost", turn.avoidable_tokens],
        ...(turn.unknown ? [["unknown", turn.unknown]] : []),
      ],
    })),
  });
  const jumps = breaks.slice(-12).map((n) =>
    h("button", { type: "button", class: "chip", onclick: () => chart.select(n) }, `${n + 1}: ${words(turns[n].cause)}`));
  detail.replaceChildren(
    h("div", { class: "title" },
      h("h2", {}, "Prompt tokens, turn by turn"),
      legend([["hit", "Hit"], ["miss", "New"], ["lost", "Missed avoidably"], ...(turns.some((turn) => turn.unknown) ? [["unknown", "No count"]] : [])])),
    h("p", { class: "note" }, [session.session, session.client].filter(Boolean).join(" \u00b7 ")),
    chart.node,
    h("div", { class: "chips" }, jumps),
    about);
}

const counts = (turn) =>
  turn.unknown ? `${number(turn.unknown)} with no cached count` : `${number(turn.hit)} hit, ${number(turn.miss + turn.write)} missed`;

function aboutTurn(turn, n) {
  const facts = [when(turn.at), turn.model, counts(turn), (turn.cost_usd ? usd(turn.cost_usd) : "no cost") + (turn.state === "estimate" ? " (an estimate)" : "")];
  const lost = counted(turn.avoidable_tokens, "token");
  const price = turn.cost_usd ? `The provider billed ${lost} again, for ${usd(turn.avoidable_usd)}.` : `The back end read ${lost} again.`;
  return [
    h("h3", { class: turn.avoidable ? "warning" : null }, `Turn ${n + 1}${turn.cause && `: ${words(turn.cause).toLowerCase()}`}`),
    h("p", { class: "note" }, facts.join(" \u00b7 ")),
    turn.avoidable && h("p", {}, price, turn.where && ` Where: ${turn.where}.`),
    (turn.was || turn.now) && diff(turn.was, turn.now),
    turn.avoidable && turn.where === null && h("p", { class: "note" }, "Its excerpt is no longer kept."),
    turn.advice && h("p", {}, h("strong", {}, "What to do. "), turn.advice),
  ].filter(Boolean);
}

function diff(was, now) {
  let same = 0;
  while (same < was.length && was[same] === now[same]) same += 1;
  const line = (name, tag, text) =>
    text && h("div", { class: name }, h("b", {}, name), h("pre", {}, text.slice(0, same), h(tag, {}, text.slice(same))));
  return h("div", { class: "diff" }, line("was", "del", was), line("now", "ins", now));
}
