// The region for a new secret. Updates, navigation and a reload leave it, until it is dismissed.

import { $, parse } from "./dom.js";

const save = () => sessionStorage.setItem("kept", $("kept").innerHTML);

// Shows a copy of a <template>, with each [data-field=NAME] set to that field of `result`.
export function keep(template, result) {
  const copy = document.importNode(template.content.firstElementChild, true);
  for (const slot of copy.querySelectorAll("[data-field]")) slot.textContent = result[slot.dataset.field] ?? "";
  copy.tabIndex = -1;
  $("kept").append(copy);
  save();
  copy.focus();
  return copy;
}

export function dropKept() {
  $("kept").replaceChildren();
  save();
}

$("kept").append(...parse(sessionStorage.getItem("kept") ?? "").body.children);
$("kept").addEventListener("click", async ({ target }) => {
  const box = target.closest("#kept > *");
  if (target.matches("[data-dismiss]")) {
    box.remove();
    save();
    document.querySelector("#view h1")?.focus();
  } else if (target.matches("[data-copy]")) {
    const secret = box.querySelector(`[data-field="${target.dataset.copy}"]`);
    getSelection().selectAllChildren(secret);
    // There is no clipboard over plain HTTP, and the selection then has to do.
    await navigator.clipboard?.writeText(secret.textContent).then(() => { target.textContent = "Copied"; }, () => {});
  }
});
