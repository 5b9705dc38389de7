// A chart is one tab stop. The arrow keys and the pointer move along it, and Enter opens a bar.

const STEPS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

const slotsOf = (chart) => [...chart.querySelectorAll(".slot")];

function point(chart, at) {
  const slots = slotsOf(chart);
  slots.forEach((slot, n) => slot.classList.toggle("pointed", n === at));
  const [reading, text] = [chart.querySelector(".reading"), slots[at]?.dataset.reading ?? ""];
  if (reading.textContent !== text) reading.textContent = text;
  chart.at = slots[at] ? at : undefined;
}

function open(slot) {
  if (slot) location.hash = slot.dataset.link;
}

document.addEventListener("keydown", (event) => {
  const chart = event.target;
  if (!chart.matches(".chart") || event.altKey || event.metaKey) return;
  const slots = slotsOf(chart);
  if (event.key === "Enter") open(slots[chart.at]);
  if (!(event.key in STEPS)) return;
  event.preventDefault();
  const from = chart.at ?? (STEPS[event.key] < 0 ? slots.length : -1);
  point(chart, Math.max(0, Math.min(slots.length - 1, from + STEPS[event.key])));
});
document.addEventListener("pointerover", ({ target }) => {
  if (target.matches(".slot")) point(target.closest(".chart"), slotsOf(target.closest(".chart")).indexOf(target));
});
document.addEventListener("click", ({ target }) => open(target.closest(".slot")));
document.addEventListener("drawn", ({ detail: { isNew } }) => {
  for (const chart of document.querySelectorAll(".chart")) point(chart, isNew ? undefined : chart.at);
});
