// Posts a form[data-post] to that JSON route. Blank fields are left out, and one with `data-null`
// is then sent as null. `data-json` on the form has further fields.
//
// `data-confirm` is a question to ask first, `data-done` what to say afterwards, and `data-keep` the
// id of a <template> to fill from the result: see kept.js. The form also gets these events, which
// bubble. Cancelling one takes over from there.
//   posting  detail.body may be changed
//   refused  detail.error, with its `status`, `message` and `reply`
//   posted   detail.result

import { announce, load, signOut } from "./app.js";
import { call, isAbort } from "./credential.js";
import { $, say } from "./dom.js";
import { keep } from "./kept.js";

const tell = (form, name, detail) => form.dispatchEvent(new CustomEvent(name, { detail, bubbles: true, cancelable: true }));

function bodyOf(form, submitter) {
  const body = JSON.parse(form.dataset.json ?? "{}");
  for (const field of form.querySelectorAll("[data-null]")) body[field.name] = null;
  for (const [name, value] of new FormData(form, submitter)) if (value.trim()) body[name] = value.trim();
  return body;
}

// A route names its fields as the JSON does, and the reader knows them by their labels.
function inWords(form, message) {
  return message.replace(/^\w+|\b[a-z]+_\w+/g, (name) => {
    const label = form.elements.namedItem(name)?.labels?.[0];
    return label ? label.firstChild.textContent.trim() : name;
  });
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.post) return;
  event.preventDefault();
  if (form.hasAttribute("aria-busy")) return;
  const [problem, body] = [form.querySelector(".error"), bodyOf(form, event.submitter)];
  say(problem, "");
  if (!tell(form, "posting", { body }) || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  // The view may have changed by the time that the answer comes.
  const template = form.dataset.keep && $(form.dataset.keep).cloneNode(true);
  const [buttons, focused] = [[...form.querySelectorAll("button:enabled")], document.activeElement];
  const setBusy = (isBusy) => {
    form.ariaBusy = isBusy ? "true" : null;
    for (const button of buttons) button.disabled = isBusy;
    if (!isBusy && document.activeElement === document.body) focused.focus();
  };
  setBusy(true);
  try {
    const result = JSON.parse(await call(form.dataset.post, { body }));
    if (!tell(form, "posted", { result })) return;
    form.reset();
    if (template) keep(template, result);
    announce(result.unconfirmed ?? form.dataset.done ?? "");
  } catch (error) {
    if (error.status === 401) signOut(error.message);
    else if (!isAbort(error) && tell(form, "refused", { error })) {
      if (form.isConnected) say(problem, inWords(form, error.message));
      else announce(error.message);
    }
    return;
  } finally {
    setBusy(false);
  }
  await load();
});

// The second click of a double click may come after a quick answer.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form[data-post] button")) event.preventDefault();
});
