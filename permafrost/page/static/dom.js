// Puts the server's HTML in the page, and changes only what differs.

const policy = window.trustedTypes?.createPolicy("view", { createHTML: (html) => html });

export const $ = (id) => document.getElementById(id);
export const parse = (html) => new DOMParser().parseFromString(policy?.createHTML(html) ?? html, "text/html");

// Shows a message as text, with what it has between backticks set as code.
export function say(node, message) {
  node.replaceChildren(...message.split(/`([^`]*)`/).map((part, n) =>
    (n % 2 ? Object.assign(document.createElement("code"), { textContent: part }) : part)).filter(Boolean));
}

// A form's own `id` is hidden by a field of that name.
const idOf = (node) => node.getAttribute?.("id") ?? "";
const isSame = (old, fresh) => old.nodeName === fresh.nodeName && idOf(old) === idOf(fresh);
const isUsers = (name) => name === "open";

// Makes `old` like `fresh`. Its nodes stay where they can, and with them the focus, the scroll and
// what has been typed. An element with `data-own` belongs to a script, and is left as it is.
export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-own") && fresh.hasAttribute("data-own")) return;
  if (old.matches("form[aria-busy]")) return;
  if (old.nodeName === "TEMPLATE") return old.content.replaceChildren(fresh.content);
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && !isUsers(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && !isUsers(name)) old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

export function morphChildren(old, fresh) {
  const spare = [...old.childNodes];
  const pairs = [...fresh.childNodes].map((child) => {
    const at = spare.findIndex((node) => isSame(node, child));
    return [at < 0 ? child : spare.splice(at, 1)[0], child];
  });
  for (const node of spare) node.remove();
  let next = old.firstChild;
  for (const [node, child] of pairs) {
    if (node === next) next = next.nextSibling;
    else old.insertBefore(node, next);
    if (node !== child) morph(node, child);
  }
}
