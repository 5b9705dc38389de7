// A chart of stacked bars. It is one tab stop, and the arrow keys move along it.

import { h, svg } from "./dom.js";

const HEIGHT = 230, LEFT = 56, TOP = 22, BOTTOM = 24, RIGHT = 6, WIDEST = 44;

// A bar is {parts: [[class, amount]], label, tick, flagged}.
export function stackedBars({ bars, name, format, width, choose, chosen = bars.length - 1 }) {
  const step = roundStep(Math.max(...bars.map((bar) => bar.parts.reduce((n, p) => n + p[1], 0))) / 4);
  const y = (amount) => HEIGHT - BOTTOM - ((HEIGHT - BOTTOM - TOP) * amount) / (4 * step);
  const slot = (width - LEFT - RIGHT) / bars.length;
  const thickness = Math.min(WIDEST, slot > 4 ? slot * 0.72 : slot);
  const tickEvery = Math.ceil((8 * String(bars.at(-1).tick).length + 18) / slot);

  const groups = bars.map((bar, index) => {
    const middle = LEFT + (index + 0.5) * slot;
    let below = 0;
    const parts = bar.parts.map(([kind, amount]) => {
      below += amount;
      const height = y(below - amount) - y(below);
      return svg("rect", { class: kind, x: middle - thickness / 2, y: y(below), width: thickness, height });
    });
    return svg("g", { class: "bar", role: "option", "aria-label": bar.label, onclick: () => select(index, true) },
      svg("title", {}, bar.label),
      svg("rect", { class: "slot", x: middle - slot / 2, y: 1, width: slot, height: HEIGHT - BOTTOM - 1, rx: 5 }),
      parts,
      bar.flagged && svg("path", { class: "flag", d: `M${middle - 6} ${y(below) - 14}h12l-6 9z` }),
      (bars.length - 1 - index) % tickEvery === 0 &&
        svg("text", { x: Math.min(middle, width - 22), y: HEIGHT - 6, "text-anchor": "middle" }, String(bar.tick)));
  });

  function select(index, focus) {
    chosen = Math.max(0, Math.min(bars.length - 1, index));
    groups.forEach((group, n) => {
      group.setAttribute("aria-selected", n === chosen);
      group.setAttribute("tabindex", n === chosen ? 0 : -1);
    });
    if (focus) groups[chosen].focus();
    choose(chosen);
  }

  function onkeydown(event) {
    const to = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 0, End: bars.length }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    select(to, true);
  }

  const grid = [0, 1, 2, 3, 4].map((n) => svg("g", { "aria-hidden": "true" },
    svg("line", { x1: LEFT, x2: width - RIGHT, y1: y(n * step), y2: y(n * step) }),
    svg("text", { x: LEFT - 8, y: y(n * step) + 4, "text-anchor": "end" }, format(n * step))));
  select(chosen, false);
  const attributes = { role: "listbox", "aria-label": name, "aria-orientation": "horizontal", onkeydown };
  return { select, node: svg("svg", { class: "chart", viewBox: `0 0 ${width} ${HEIGHT}`, ...attributes }, grid, groups) };
}

export const legend = (entries) =>
  h("ul", { class: "legend" }, entries.map(([kind, name]) => h("li", {}, h("i", { class: kind }), name)));

function roundStep(least) {
  if (!(least > 0)) return 1;
  const unit = 10 ** Math.floor(Math.log10(least));
  return unit * [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10].find((n) => n * unit >= least);
}
