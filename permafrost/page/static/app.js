// Shows the view that the URL names, and keeps it up to date. A reply is one whole view, and only
// the latest request's is used, so no figure can belong to another selection or credential.

import { call, hold, isAbort, isSignedIn, issued, Refusal, release, step } from "./credential.js";
import { $, morphChildren, parse, say } from "./dom.js";
import { dropKept } from "./kept.js";

const UPDATE_MS = 15_000;
const IDLE_SHARE = 30; // a view that is slow to read is left alone for this many times as long
const LONGEST_UPDATE_MS = 120_000;
const TYPING_MS = 250;
const ANNOUNCE_MS = 8000;

let loading = null; // the AbortController of the request that is wanted
let shown = null; // the place that #view shows
let typedIn = null; // the form that has been used since the last link was followed
let revealed = null; // the id of what the last click changes, which may be out of sight
const timers = {};

const place = () => location.hash.slice(1);
export const isDrawn = () => shown === place();

function later(name, ms, action) {
  clearTimeout(timers[name]);
  timers[name] = setTimeout(action, ms);
}

export function announce(message) {
  say($("done"), message);
  later("done", Math.max(ANNOUNCE_MS, 100 * message.length), () => say($("done"), ""));
}

function complain(message) {
  $("problem").hidden = !message;
  say($("problem").firstChild, message);
}

function setLoading(request) {
  loading?.abort();
  loading = request;
  const isChanging = request !== null && !isDrawn();
  $("view").ariaBusy = isChanging;
  $("loading").textContent = isChanging ? "Loading\u2026" : "";
}

function draw(page) {
  const [focused, isNew] = [document.activeElement, !isDrawn()];
  const heading = document.querySelector("#view h1")?.textContent;
  document.title = page.title;
  for (const id of ["masthead", "view"]) morphChildren($(id), page.getElementById(id));
  $("sign-in").hidden = true;
  $("key").value = "";
  $("sign-out").hidden = false;
  if (isNew) for (const form of document.querySelectorAll("form[data-go]")) if (form !== typedIn) form.reset();
  const title = document.querySelector("#view h1");
  const isElsewhere = isNew && title?.textContent !== heading;
  (isElsewhere || !focused.isConnected ? title : focused)?.focus({ preventScroll: true });
  if (isElsewhere) scrollTo(0, 0);
  else if (isNew) $(revealed)?.scrollIntoView({ block: "nearest" });
  if (isNew) revealed = null;
  shown = place();
  document.dispatchEvent(new CustomEvent("drawn", { detail: { isNew } }));
}

export async function load() {
  if (!isSignedIn()) return;
  const [request, began] = [new AbortController(), performance.now()];
  setLoading(request);
  const query = new URLSearchParams({ place: place(), width: $("view").clientWidth });
  try {
    draw(parse(await call(`page/view?${query}`, { signal: request.signal })));
    complain("");
  } catch (error) {
    if (isAbort(error)) return;
    if (!(error instanceof Refusal)) throw error;
    if (error.status === 401 || !$("sign-in").hidden) return signOut(error.message);
    if (!isDrawn()) {
      $("view").replaceChildren();
      shown = null;
    }
    $("sign-out").hidden = false;
    complain(shown === null ? error.message : `${error.message} These figures are no longer up to date.`);
  } finally {
    if (loading === request) setLoading(null);
    const rest = Math.min(IDLE_SHARE * (performance.now() - began), LONGEST_UPDATE_MS);
    later("update", Math.max(UPDATE_MS, rest), update);
  }
}

function update() {
  if (!document.hidden && !loading) load();
}

// The place stays in the URL, so that the next sign-in leads back to it.
export function signOut(why = "") {
  hold(null);
  setLoading(null);
  shown = null;
  for (const id of ["masthead", "view", "done"]) $(id).replaceChildren();
  complain("");
  document.title = "Permafrost";
  [$("sign-in").hidden, $("sign-out").hidden] = [false, true];
  say($("sign-in").querySelector(".error"), why);
  $("key").select();
  $("key").focus();
  step("signin").then(({ offered }) => { $("with-provider").hidden = !offered; }, () => {});
}

function signIn(credential) {
  dropKept();
  hold(credential);
  say($("sign-in").querySelector(".error"), "");
  return load();
}

// The provider's answer counts only in the tab that asked for it, which alone has the ticket.
async function finishSignIn(answer) {
  const begun = JSON.parse(sessionStorage.getItem("begun"));
  sessionStorage.removeItem("begun");
  history.replaceState(null, "", `#${begun?.place ?? ""}`);
  if (!begun) throw new Refusal(401, "That sign-in did not begin in this tab.");
  if (!answer.has("code")) throw new Refusal(401, "The identity provider refused the sign-in.");
  await signIn(issued(await step("signin/finish", { ticket: begun.ticket, state: answer.get("state"), code: answer.get("code") })));
}

// A form[data-go] changes the place by its fields. A blank one is taken out of the URL.
function go(form, isTyping) {
  const fields = new URLSearchParams(place());
  const wasSearching = fields.has("search");
  fields.delete("offset");
  for (const [name, value] of new FormData(form)) {
    if (value.trim()) fields.set(name, value.trim());
    else fields.delete(name);
  }
  history[isTyping && wasSearching ? "replaceState" : "pushState"](null, "", `#${fields}`);
  load();
}

async function download({ download: route, name }) {
  const link = Object.assign(document.createElement("a"), { download: name });
  link.href = URL.createObjectURL(await call(route, { isFile: true }));
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  if (/^[!-~]+$/.test(key)) signIn({ key });
  else signOut("That is not a key: it has a space or an unusual character. Copy it again.");
});
$("with-provider").addEventListener("click", () => step("signin/begin", {}).then(({ ticket, url }) => {
  sessionStorage.setItem("begun", JSON.stringify({ ticket, place: place() }));
  location.assign(url);
}, (error) => signOut(error.message)));
$("sign-out").addEventListener("click", () => {
  release().catch((error) => announce(`The sign-in could not be ended at the service. ${error.message}`));
  dropKept();
  history.pushState(null, "", "#");
  signOut();
});
document.addEventListener("submit", (event) => {
  if (!event.target.matches("[data-go]")) return;
  event.preventDefault();
  clearTimeout(timers.typing);
  go(event.target, false);
});
document.addEventListener("input", ({ target: { form } }) => {
  typedIn = form;
  if (form?.dataset.go === "typing") later("typing", TYPING_MS, () => go(form, true));
});
document.addEventListener("click", ({ target }) => {
  revealed = target.closest("[data-reveal]")?.dataset.reveal;
  if (target.matches("[data-refresh]")) load();
  if (target.matches("[data-download]")) download(target.dataset).catch((error) => isAbort(error) || announce(error.message));
});
document.addEventListener("visibilitychange", update);
addEventListener("resize", () => later("update", TYPING_MS, update));
addEventListener("hashchange", () => {
  typedIn = null;
  clearTimeout(timers.typing);
  load();
});

const answer = new URLSearchParams(place());
if (answer.has("state")) finishSignIn(answer).catch((error) => signOut(error.message));
else if (isSignedIn()) load();
else signOut();
