// Memory, cell by cell. Every cell gets the same width, so a quick one that leaks is as plain as a slow one.

import { fill, html, redraw, svg } from "./dom.js";
import * as format from "./format.js";

/** @import { Store } from "./store.js" */
/** @import { Cell, Usage } from "./types" */

const HEIGHT = 140;
const TOP = 28;
const BASE = HEIGHT - 18;
const AXIS_WIDTH = 54;
const NARROWEST_CELL = 9;
const FEWEST_SLOTS = 8;
const LABEL_WIDTH = 34;
const NOTABLE_BYTES = 1 << 20;
const MOST_OUTSIDE_MARKS = 3;
const OUTSIDE_SHARE = 0.02; // Of the chart's height. Python itself grows by less all the time.
const MARK_WIDTH = 132;
const SIGN_WIDTH = 9;

/** @param {Usage} usage */
const total = ([workspace, other]) => workspace + other;
/** @param {Cell} cell */
const growth = (cell) => total(cell.after) - total(cell.before);
/** @param {Cell} cell */
const growthOutside = (cell) => cell.after[1] - cell.before[1];

/**
 * The cell that grew most, and then those that grew most outside the workspace, where a leak would be.
 * @param {Cell[]} cells
 * @param {Cell | undefined} grower
 * @param {number} top
 * @returns {{ cell: Cell, kind: string, sign: string, text: string }[]}
 */
function marksOf(cells, grower, top) {
  const outside = cells
    .filter((cell) => cell !== grower && growthOutside(cell) >= Math.max(4 * NOTABLE_BYTES, top * OUTSIDE_SHARE))
    .sort((a, b) => growthOutside(b) - growthOutside(a))
    .slice(0, MOST_OUTSIDE_MARKS)
    .map((cell) => ({ cell, kind: "outside", sign: "△", text: `${format.change(growthOutside(cell))} outside` }));
  return grower
    ? [{ cell: grower, kind: "most", sign: "▲", text: format.change(growth(grower)) }, ...outside]
    : outside;
}

/**
 * A round number of bytes, no less than `bytes`.
 * @param {number} bytes
 */
function ceiling(bytes) {
  const step = 2 ** (Math.floor(Math.log2(Math.max(bytes, NOTABLE_BYTES))) - 1);
  return Math.max(Math.ceil(bytes / step), 2) * step;
}

export class Timeline {
  #store;
  #readout = html("div", { class: "gw-readout", "aria-live": "off" });
  #key = html("span", "gw-key gw-end");
  #chart = html("div", {
    class: "gw-chart",
    tabindex: 0,
    role: "group",
    "aria-label": "Memory by cell. Use the arrow keys.",
  });
  element = html(
    "div",
    "gw-timeline",
    html("div", "gw-line", html("span", "gw-heading", "Memory by cell"), this.#key),
    this.#chart,
    this.#readout,
  );
  /** @type {Cell[]} */
  #all = [];
  /** @type {Cell[]} */
  #shown = [];
  #slot = 1;
  /** @type {number | undefined} The serial of the cell under the pointer or the keyboard. */
  #chosen;
  /** @type {number | undefined} The serial of the last cell shown, once the keyboard has gone back in time. */
  #last;

  /** @param {Store} store */
  constructor(store) {
    this.#store = store;
    this.#chart.addEventListener("pointermove", (event) => {
      const x = event.clientX - this.#chart.getBoundingClientRect().left - AXIS_WIDTH;
      this.#choose(this.#shown[Math.floor(x / this.#slot)]);
    });
    this.#chart.addEventListener("pointerleave", () => this.#choose(undefined));
    this.#chart.addEventListener("focus", () => this.#readout.setAttribute("aria-live", "polite"));
    this.#chart.addEventListener("blur", () => {
      this.#readout.setAttribute("aria-live", "off");
      this.#last = undefined;
      this.#choose(undefined);
    });
    this.#chart.addEventListener("keydown", (event) => this.#onKey(event));
  }

  update() {
    this.#all = [...this.#store.cells.values()].sort((a, b) => a.serial - b.serial);
    this.element.hidden = !this.#all.length;
    const width = this.#chart.clientWidth;
    if (width <= AXIS_WIDTH + NARROWEST_CELL) return;
    const room = Math.floor((width - AXIS_WIDTH) / NARROWEST_CELL);
    const end = Math.max(this.#all.findIndex((cell) => cell.serial === this.#last) + 1 || this.#all.length, room);
    this.#shown = this.#all.slice(end - room, end);
    this.#slot = (width - AXIS_WIDTH) / Math.max(this.#shown.length, FEWEST_SLOTS);
    const largest = this.#shown.reduce((a, b) => (growth(b) > growth(a) ? b : a), this.#shown[0]);
    const grower = largest && growth(largest) >= NOTABLE_BYTES ? largest : undefined;
    const chosen = this.#shown.find((cell) => cell.serial === this.#chosen);
    const other = this.#store.summary?.backend === "cuda" ? "other arrays" : "rest of Python";
    redraw(this.#key, other, () => [
      html("span", {}, html("span", "gw-swatch gw-part-workspace"), "workspace"),
      html("span", {}, html("span", "gw-swatch gw-part-rest"), other),
    ]);
    redraw(this.#chart, [width, this.#shown, chosen?.serial], () => [this.#draw(width, grower, chosen)]);
    const told = chosen ?? grower ?? this.#shown.at(-1);
    redraw(this.#readout, [told, !chosen], () => (told ? describe(told, other, !chosen && told === grower) : []));
  }

  /** @param {Cell | undefined} cell */
  #choose(cell) {
    if (cell?.serial === this.#chosen) return;
    this.#chosen = cell?.serial;
    this.update();
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const found = this.#all.findIndex((cell) => cell.serial === this.#chosen);
    const at = found < 0 ? this.#all.length : found;
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: Infinity }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    const cell = this.#all[Math.max(0, Math.min(to, this.#all.length - 1))];
    if (!this.#shown.includes(cell)) this.#last = cell.serial;
    this.#choose(cell);
  }

  /**
   * @param {number} width
   * @param {Cell | undefined} grower
   * @param {Cell | undefined} chosen
   */
  #draw(width, grower, chosen) {
    const slot = this.#slot;
    const top = ceiling(
      Math.max(...this.#shown.map((cell) => cell.peak ?? Math.max(total(cell.before), total(cell.after)))),
    );
    /** @param {number} bytes */
    const y = (bytes) => BASE - ((BASE - TOP) * bytes) / top;
    /** @param {Cell} cell */
    const left = (cell) => AXIS_WIDTH + this.#shown.indexOf(cell) * slot;
    /** @param {(usage: Usage) => number} height */
    const outline = (height) =>
      this.#shown
        .flatMap((cell) =>
          [cell.before, ...cell.samples, cell.after].map((usage, index, { length }) => {
            return `${(left(cell) + (slot * index) / (length - 1)).toFixed(1)},${y(height(usage)).toFixed(1)}`;
          }),
        )
        .join(" ");
    /** @param {Cell} cell @param {string} kind */
    const band = (cell, kind) => svg("rect", { class: kind, x: left(cell), width: slot, y: 0, height: BASE });
    const right = AXIS_WIDTH + this.#shown.length * slot;
    const [all, workspace] = [outline(total), outline((usage) => usage[0])];
    const chart = svg("svg", { width, height: HEIGHT, "aria-hidden": "true" });
    const every = Math.ceil(LABEL_WIDTH / slot);
    const marks = marksOf(this.#shown, grower, top);
    /** @type {{ x: number, y: number }[]} */
    const taken = [];
    // The sign stands over its own cell, and the figure lies on whichever side has room.
    const labels = marks.map(({ cell, kind, sign, text }) => {
      const middle = left(cell) + slot / 2;
      const goesLeft = middle + MARK_WIDTH > width;
      const start = goesLeft ? middle - MARK_WIDTH : middle;
      const y = [11, 23].find((y) => taken.every((other) => other.y !== y || Math.abs(other.x - start) >= MARK_WIDTH));
      if (y === undefined) return false;
      taken.push({ x: start, y });
      const place = {
        x: middle + (goesLeft ? SIGN_WIDTH : -SIGN_WIDTH) / 2,
        y,
        "text-anchor": goesLeft ? "end" : "start",
      };
      return svg(
        "text",
        { class: `gw-growth gw-grew-${kind}`, ...place },
        goesLeft ? `${text} ${sign}` : `${sign} ${text}`,
      );
    });
    fill(
      chart,
      ...marks.map(({ cell, kind }) => band(cell, `gw-grower gw-grew-${kind}`)),
      chosen && band(chosen, "gw-chosen"),
      ...[0, top / 2, top].flatMap((bytes) => [
        svg("line", { class: "gw-grid", x1: AXIS_WIDTH, x2: width, y1: y(bytes), y2: y(bytes) }),
        svg("text", { x: AXIS_WIDTH - 6, y: y(bytes) + 3, "text-anchor": "end" }, format.size(bytes).replace(".0", "")),
      ]),
      svg("polygon", { class: "gw-area-rest", points: `${all} ${workspace.split(" ").reverse().join(" ")}` }),
      svg("polygon", { class: "gw-area-workspace", points: `${AXIS_WIDTH},${BASE} ${workspace} ${right},${BASE}` }),
      svg("polyline", { class: "gw-edge-rest", points: all }),
      svg("polyline", { class: "gw-edge-workspace", points: workspace }),
      ...this.#shown.flatMap((cell) => [
        svg("line", { class: "gw-grid", x1: left(cell) + slot, x2: left(cell) + slot, y1: TOP, y2: BASE + 3 }),
        cell.serial % every === 0 &&
          svg("text", { x: left(cell) + slot / 2, y: HEIGHT - 4, "text-anchor": "middle" }, format.cell(cell.number)),
      ]),
      ...labels,
    );
    return chart;
  }
}

/**
 * @param {Cell} cell
 * @param {string} other What the second series is called.
 * @param {boolean} grewMost
 */
function describe(cell, other, grewMost) {
  const [workspace, rest] = [0, 1].map((series) => format.change(cell.after[series] - cell.before[series]));
  return [
    html(
      "div",
      {},
      html("b", {}, `Cell ${format.cell(cell.number)}${grewMost ? " grew most" : ""}`),
      html("code", {}, cell.caption),
    ),
    html(
      "div",
      {},
      html("b", {}, format.change(growth(cell))),
      html("span", {}, `peak ${format.size(cell.peak)}`),
      html("span", "gw-quiet", `workspace ${workspace}`),
      html("span", "gw-quiet", `${other} ${rest}`),
      html("span", "gw-quiet", cell.seconds === null ? "running" : format.duration(cell.seconds)),
    ),
  ];
}
