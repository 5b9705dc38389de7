// Signs in, and shows the view that suits the key.

import { developerView } from "./developer.js";
import { operatorView } from "./operator.js";

const $ = (id) => document.getElementById(id);

async function api(route, body) {
  const response = await fetch(route, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${sessionStorage.getItem("key")}` },
    body: body && JSON.stringify(body),
  });
  const found = await response.json().catch(() => ({}));
  if (response.ok) return found;
  const message = found.error?.message ?? `The service answered with status ${response.status}.`;
  throw Object.assign(new Error(message.replace("Permafrost: ", "")), { status: response.status });
}

function report(error) {
  $("problem").hidden = !error;
  $("problem").textContent = error ? (error.status ? error.message : "The service cannot be reached.") : "";
}

// Makes an event handler that shows its failure.
const guarded = (action) => (...given) => {
  report(null);
  return action(...given).catch(report);
};

function signedIn(who) {
  $("who").textContent = who;
  $("sign-in").hidden = Boolean(who);
  $("refresh").hidden = $("sign-out").hidden = !who;
  $("switch").hidden = !who || (sessionStorage.getItem("role") ?? "developer") === "developer";
  if (!who) {
    sessionStorage.clear();
    $("view").replaceChildren();
    $("key").focus();
  }
}

// The admin token is refused wherever a key is wanted, and only it is let in to the admin's routes.
async function show() {
  let stats = null;
  try {
    stats = await api("stats").catch(async (error) => {
      await api("admin/budgets").catch(() => Promise.reject(error));
      return null;
    });
  } catch (error) {
    if (error.status === 401) signedIn("");
    throw error;
  }
  signedIn(stats ? [stats.developer, stats.team].filter(Boolean).join(" \u00b7 ") : "Operator");
  const isOwn = stats && ($("switch").hidden || sessionStorage.getItem("view") === "own");
  $("switch").textContent = isOwn ? "Reports" : "My usage";
  await (isOwn ? developerView : operatorView)($("view"), api, guarded, stats);
}

$("sign-in").addEventListener("submit", guarded(async (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  if (!/^[!-~]+$/.test(key)) throw Object.assign(new Error("That is not a key. Copy it again."), { status: 401 });
  sessionStorage.setItem("key", key);
  $("key").value = "";
  await show();
}));
$("with-provider").addEventListener("click", guarded(async () => {
  const begun = await api("signin/begin", {});
  sessionStorage.setItem("ticket", begun.ticket);
  location.assign(begun.url);
}));

// The provider's answer counts only in the tab that asked for it, which alone has the ticket.
async function finishSignIn(answer) {
  const ticket = sessionStorage.getItem("ticket");
  sessionStorage.removeItem("ticket");
  history.replaceState(null, "", location.pathname);
  if (!ticket || !answer.has("code")) {
    const why = ticket ? "The identity provider refused the sign-in." : "That sign-in did not begin in this tab.";
    throw Object.assign(new Error(why), { status: 401 });
  }
  const issued = await api("signin/finish", { ticket, state: answer.get("state"), code: answer.get("code") });
  sessionStorage.setItem("key", issued.key);
  sessionStorage.setItem("renewal", issued.renewal);
  sessionStorage.setItem("role", issued.role);
  await show();
}

async function signOut() {
  const renewal = sessionStorage.getItem("renewal");
  signedIn("");
  if (renewal) await api("signin/end", { renewal });
}

$("switch").addEventListener("click", guarded(() => {
  sessionStorage.setItem("view", sessionStorage.getItem("view") === "own" ? "reports" : "own");
  return show();
}));
$("refresh").addEventListener("click", guarded(show));
$("sign-out").addEventListener("click", guarded(signOut));
api("signin").then((found) => { $("provider").hidden = !found.offered; }, report);
const answer = new URLSearchParams(location.hash.slice(1));
if (answer.has("state")) guarded(finishSignIn)(answer);
else if (sessionStorage.getItem("key")) guarded(show)();
