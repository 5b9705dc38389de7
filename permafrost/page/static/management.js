// What the forms for keys, people and budgets do beyond forms.js.

const slotOf = (form) => `request ${form.dataset.post}`;
const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const button = (textContent, properties) => Object.assign(document.createElement("button"), { textContent, ...properties });

function clear(form) {
  for (const field of form.querySelectorAll("[aria-invalid]")) field.ariaInvalid = null;
}

// A form[data-once] keeps its request id until the service has answered, even through a reload. So
// if the answer is lost, sending the form again gives the same secret and makes no second one.
document.addEventListener("posting", (event) => {
  const [form, { body }] = [event.target, event.detail];
  clear(form);
  if ("once" in form.dataset) {
    body.request_id = sessionStorage.getItem(slotOf(form)) ?? randomId();
    sessionStorage.setItem(slotOf(form), body.request_id);
  }
  const isZero = ([name, value]) => /_(usd|tokens)$/.test(name) && Number(value) === 0;
  if (form.dataset.zero && Object.entries(body).some(isZero) && !confirm(form.dataset.zero)) event.preventDefault();
});

document.addEventListener("posted", ({ target }) => sessionStorage.removeItem(slotOf(target)));

document.addEventListener("refused", (event) => {
  const [form, { status, reply }] = [event.target, event.detail.error];
  if (status >= 400 && status < 500) sessionStorage.removeItem(slotOf(form));
  const field = form.elements.namedItem(reply?.error?.field ?? "");
  if (!field) return;
  field.ariaInvalid = "true";
  field.focus();
  if (reply.error.meant) {
    event.preventDefault();
    askAboutTeam(form, field, reply.error.meant);
  }
});

function askAboutTeam(form, field, meant) {
  const [problem, typed] = [form.querySelector(".error"), field.value.trim()];
  const accept = button(`Use \u201c${meant}\u201d`, { onclick: () => { field.value = meant; } });
  const insist = button(`Make a new team \u201c${typed}\u201d`, { name: "allow_close_teams", value: "true" });
  problem.replaceChildren(`There is no team \u201c${typed}\u201d. Did you mean \u201c${meant}\u201d?`, accept, insist);
  field.addEventListener("input", () => problem.replaceChildren(), { once: true });
}
