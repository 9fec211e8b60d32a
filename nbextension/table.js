// The table of entries. Only the rows in view exist as elements, so its length costs nothing.
// The inset, which holds the details, lies under the open row and pushes the later ones down.

import { button, html, redraw, reveal, setAttributes } from "./dom.js";
import * as format from "./format.js";
import { COLUMNS, list } from "./listing.js";

/** @import { Store } from "./store.js" */
/** @import { Column } from "./listing.js" */
/** @import { Row } from "./types" */

const SPARE_ROWS = 6;
const MOST_WORKERS_FIRST = 6;

/** @param {Row | undefined} row */
const folds = (row) => Boolean(row?.isDict || row?.hasParts);

export class Table {
  #store;
  #onOpen;
  #idPrefix = `gw-${Math.random().toString(36).slice(2)}`;
  #view = { column: COLUMNS[3], descending: true, filter: "", unfolded: /** @type {Set<string>} */ (new Set()) };
  /** @type {Row[]} */
  #listed = [];
  #listedVersion = -1;
  #largest = 1;
  /** @type {Map<string, HTMLElement>} */
  #elements = new Map();
  /** @type {string | undefined} The row that the keyboard is on. */
  #active;
  /** @type {string | undefined} */
  #open;
  /** The index of the row that the inset follows. It stays when that row goes, so that the outcome is shown there. */
  #insetAfter = -1;
  #insetHeight = 0;
  inset = html("div", { role: "gridcell" });
  #insetRow = html("div", { class: "gw-inset", role: "row" }, this.inset);

  #heading = html("span", "gw-heading");
  #count = html("span", "gw-quiet");
  #filter = html("input", {
    type: "search",
    class: "gw-filter gw-end",
    placeholder: "Filter",
    "aria-label": "Filter the table",
  });
  #headers = COLUMNS.map((column) =>
    html(
      "div",
      { role: "columnheader", class: `gw-${column.key}` },
      button(column.label, () => this.#sortBy(column), { class: "gw-sort", title: column.meaning, tabindex: -1 }),
    ),
  );
  #body = html("div", { class: "gw-body", role: "rowgroup" }, this.#insetRow);
  #scroller = html("div", { class: "gw-scroller", tabindex: -1, role: "presentation" }, this.#body);
  #grid = html(
    "div",
    { class: "gw-table", role: "treegrid", tabindex: 0, "aria-label": "Arrays and objects" },
    html("div", { class: "gw-head", role: "row", "aria-rowindex": 1 }, ...this.#headers),
    this.#scroller,
  );
  #noMatch = html("p", "gw-empty", "Nothing matches the filter.");
  #empty = html(
    "div",
    { class: "gw-empty", tabindex: -1 },
    html("b", {}, "The workspace is empty"),
    html("p", {}, "Declare an array, a model or a table, and it is reused when its cell runs again:"),
    html("code", {}, "%gpu x = xp.zeros((1024, 1024))"),
    html(
      "p",
      {},
      "With ",
      html("code", {}, "--keep"),
      " it outlives a restart too. ",
      html("code", {}, "%gpu help"),
      " has the rest.",
    ),
  );
  #toolbar = html("div", "gw-line", this.#heading, this.#count, this.#filter);
  element = html("div", "gw-arrays", this.#toolbar, this.#grid, this.#noMatch, this.#empty);

  /**
   * @param {Store} store
   * @param {(id: string | undefined, toFree?: boolean) => void} onOpen
   */
  constructor(store, onOpen) {
    this.#store = store;
    this.#onOpen = onOpen;
    this.#filter.addEventListener("input", () => {
      this.#view.filter = this.#filter.value;
      this.#scroller.scrollTop = 0;
      this.#relist();
    });
    this.#filter.addEventListener("keydown", (event) => {
      if (!["ArrowDown", "Enter"].includes(event.key) || event.shiftKey || event.ctrlKey || !this.#listed.length)
        return;
      event.preventDefault();
      this.focus();
      this.#moveTo(0);
    });
    new ResizeObserver(() => requestAnimationFrame(() => this.#drawRows())).observe(this.#insetRow);
    this.#scroller.addEventListener("scroll", () => this.#drawRows(), { passive: true });
    this.#scroller.addEventListener("focus", () => this.focus());
    this.#grid.addEventListener("keydown", (event) => this.#onKey(event));
  }

  focus() {
    const target = this.#listed.length ? this.#grid : this.#empty.hidden ? this.#filter : this.#empty;
    target.focus({ preventScroll: true });
  }

  /** Whether the inset has a row to follow. */
  get hasInset() {
    return this.#insetAfter >= 0;
  }

  /** @param {string | undefined} open The row whose details are shown. */
  update(open) {
    const hasMoved = open !== this.#open;
    this.#open = open;
    if (this.#listedVersion === this.#store.rowsVersion && !hasMoved) this.#drawRows();
    else this.#relist();
    const element = this.#elements.get(open ?? "");
    if (hasMoved && element) for (const part of [this.#insetRow, element]) reveal(part);
  }

  /** @param {Row[]} earlier What was listed until now. */
  #followRows(earlier) {
    /** @type {(rows: Row[], id: string | undefined) => number} */
    const indexIn = (rows, id) => rows.findIndex((row) => row.id === id);
    const last = this.#listed.length - 1;
    if (indexIn(this.#listed, this.#active) < 0)
      this.#active = this.#listed[Math.min(indexIn(earlier, this.#active), last)]?.id;
    let at = indexIn(this.#listed, this.#open);
    if (at >= 0) {
      // An object's parts, or a few workers, come before the details. Many rows would push those out of sight.
      const inner = this.#listed.filter((row) => row.parent === this.#open && (row.isPart || row.onCluster));
      if (inner.length <= MOST_WORKERS_FIRST || inner[0].isPart) at += inner.length;
    } else if (this.#open !== undefined && this.#store.rows.has(this.#open)) {
      this.#open = undefined; // It was filtered or folded away.
      this.#onOpen(undefined);
    } else if (this.#open !== undefined) {
      const wasAt = indexIn(earlier, this.#open);
      at = Math.min(wasAt < 0 ? this.#insetAfter : Math.max(wasAt - 1, 0), last);
    }
    this.#insetAfter = at;
  }

  #relist() {
    const top = [...this.#store.rows.values()].filter((row) => !row.parent);
    const ordinary = top.filter((row) => row.family).length;
    const held = top.filter(format.isHeld).length;
    this.#listedVersion = this.#store.rowsVersion;
    const earlier = this.#listed;
    this.#listed = list(this.#store.rows.values(), this.#view);
    this.#followRows(earlier);
    this.#heading.textContent = top.some((row) => row.isObject) ? "Arrays and objects" : "Arrays";
    this.#largest = top.reduce((most, row) => Math.max(most, row.size), 1);
    this.#count.textContent = [
      this.#view.filter.trim() && `${this.#listed.filter((row) => !row.parent).length} shown`,
      `${(top.length - ordinary - held).toLocaleString("en")} declared`,
      held && `${held} deleted but held`,
      ordinary && `${ordinary} ordinary`,
    ]
      .filter(Boolean)
      .join(" · ");
    this.#toolbar.hidden = !top.length;
    this.#empty.hidden = top.length > 0;
    this.#grid.hidden = !this.#listed.length;
    this.#noMatch.hidden = !top.length || this.#listed.length > 0;
    this.#grid.setAttribute("aria-rowcount", String(this.#listed.length + 1));
    this.#body.style.setProperty("--gw-rows", String(this.#listed.length));
    const order = this.#view.descending ? "descending" : "ascending";
    for (const [i, header] of this.#headers.entries()) {
      setAttributes(header, { "aria-sort": COLUMNS[i] === this.#view.column && order });
    }
    this.#drawRows();
  }

  /** The style sheet decides: rows take two lines in a narrow panel. */
  #rowHeight() {
    return parseFloat(getComputedStyle(this.#body).getPropertyValue("--gw-row-height")) || 28;
  }

  #drawRows() {
    const height = this.#rowHeight();
    this.#insetHeight = this.hasInset ? this.#insetRow.offsetHeight : 0;
    this.#grid.style.setProperty("--gw-inset-height", `${this.#insetHeight}px`);
    this.#insetRow.style.top = `${(this.#insetAfter + 1) * height}px`;
    const { scrollTop, clientHeight } = this.#scroller;
    const first = Math.max(Math.floor((scrollTop - this.#insetHeight) / height) - SPARE_ROWS, 0);
    const rows = this.#listed.slice(first, Math.ceil((scrollTop + clientHeight) / height) + SPARE_ROWS);
    const wanted = new Set(rows.map((row) => row.id));
    for (const [id, element] of this.#elements) {
      if (wanted.has(id)) continue;
      element.remove();
      this.#elements.delete(id);
    }
    // Elements stay in reading order, and one that is already in its place is not moved from under a click.
    // Nor is the inset, which would lose the focus.
    const elements = rows.map((row, offset) => this.#drawRow(row, first + offset));
    const split = Math.max(this.#insetAfter + 1 - first, 0);
    /** @type {HTMLElement[]} */
    let [previous, next] = [this.#insetRow, this.#insetRow];
    for (const element of elements.slice(split)) {
      if (previous.nextElementSibling !== element) previous.after(element);
      previous = element;
    }
    for (const element of elements.slice(0, split).reverse()) {
      if (next.previousElementSibling !== element) next.before(element);
      next = element;
    }
    setAttributes(this.#grid, { "aria-activedescendant": this.#elements.get(this.#active ?? "")?.id });
  }

  /**
   * @param {Row} row
   * @param {number} index
   */
  #drawRow(row, index) {
    let element = this.#elements.get(row.id);
    if (!element) {
      element = html("div", { role: "row" });
      element.addEventListener("click", () => this.#toggle(row.id));
      this.#elements.set(row.id, element);
    }
    const kinds = [
      format.isHeld(row) && "held",
      row.family && "ordinary",
      row.parent && "member",
      row.location !== "device" && row.location,
      format.notes(row).length > 0 && "noted",
      row.id === this.#active && "active",
      this.hasInset && index > this.#insetAfter && "below-inset",
    ];
    setAttributes(element, {
      id: `${this.#idPrefix}-${index}`,
      class: ["row", ...kinds].flatMap((kind) => (kind ? `gw-${kind}` : [])).join(" "),
      "aria-rowindex": index + 2,
      "aria-level": row.parent ? 2 : 1,
      "aria-selected": String(row.id === this.#open),
      "aria-expanded": folds(row) && String(this.#listed[index + 1]?.parent === row.id),
    });
    element.style.setProperty("--gw-index", String(index));
    const clicks = this.#store
      .requestsFor(row.id)
      .filter(({ action, queued, isSlow }) => (queued || isSlow) && action !== "holders")
      .map(({ action, queued }) =>
        queued ? `${action === "discard" ? "refresh" : action} queued` : `${format.atWork(action)}…`,
      );
    const location = locationText(row, this.#store.summary);
    redraw(element, [row, this.#largest, clicks, location], () => cells(row, this.#largest, clicks, location));
    return element;
  }

  /** @param {Column} column */
  #sortBy(column) {
    const largestFirst = ["shape", "size", "made", "named"].includes(column.key);
    this.#view.descending = column === this.#view.column ? !this.#view.descending : largestFirst;
    this.#view.column = column;
    this.#relist();
  }

  /** @param {string} id */
  #toggle(id) {
    this.#active = id;
    const opens = id !== this.#open;
    this.#fold(id, opens);
    this.#onOpen(opens ? id : undefined);
  }

  /**
   * @param {string} id
   * @param {boolean} open
   */
  #fold(id, open) {
    if (!folds(this.#store.rows.get(id))) return;
    this.#view.unfolded[open ? "add" : "delete"](id);
    this.#relist();
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    if (event.target !== this.#grid) return this.#onHeaderKey(event);
    const at = this.#listed.findIndex((row) => row.id === this.#active);
    const row = this.#listed[at];
    const page = Math.floor(this.#scroller.clientHeight / this.#rowHeight());
    const to = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + page, PageUp: at - page, Home: 0, End: Infinity }[
      event.key
    ];
    if (event.key === "ArrowUp" && at <= 0) this.#sortButtons()[0].focus();
    else if (to !== undefined) this.#moveTo(Math.max(0, Math.min(to, this.#listed.length - 1)));
    else if (!row) return;
    else if (event.key === "Enter" || event.key === " ") this.#toggle(row.id);
    else if (event.key === "ArrowRight") this.#fold(row.id, true);
    else if (event.key === "ArrowLeft") {
      this.#active = row.parent ?? row.id;
      this.#fold(this.#active, false);
    } else if (event.key === "Delete") this.#onOpen(row.id, true);
    else return;
    event.preventDefault();
  }

  #sortButtons() {
    return this.#headers.flatMap((header) => (header.offsetWidth ? [...header.querySelectorAll("button")] : []));
  }

  /**
   * The headings are reached by the arrows, so that one Tab leads from a row to its buttons.
   * @param {KeyboardEvent} event
   */
  #onHeaderKey(event) {
    const buttons = this.#sortButtons();
    const at = buttons.findIndex((each) => each.matches(":focus"));
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1 }[event.key];
    if (at < 0 || (to === undefined && event.key !== "ArrowDown")) return;
    event.preventDefault();
    if (to !== undefined) return buttons[to]?.focus();
    this.focus();
    this.#moveTo(0);
  }

  /** @param {number} index */
  #moveTo(index) {
    const height = this.#rowHeight();
    const top = index * height + (this.hasInset && index > this.#insetAfter ? this.#insetHeight : 0);
    const { scrollTop, clientHeight } = this.#scroller;
    this.#active = this.#listed[index].id;
    this.#scroller.scrollTop = Math.min(Math.max(scrollTop, top + height - clientHeight), top);
    this.#drawRows();
    this.#elements.get(this.#active)?.scrollIntoView({ block: "nearest" });
  }
}

/**
 * @param {Row} row
 * @param {{ backend: string, devices: unknown[] } | null | undefined} summary
 */
function locationText(row, summary) {
  if (summary?.backend === "host" && ["device", "host"].includes(row.location)) return "RAM";
  return row.location === "device" && (summary?.devices.length ?? 0) > 1 ? `device ${row.device ?? 0}` : row.location;
}

/**
 * @param {Row} row
 * @param {number} largest
 * @param {string[]} clicks What is waiting to be done to it, or being done.
 * @param {string} location
 */
function cells(row, largest, clicks, location) {
  const bar = html("span");
  bar.style.width = `${(100 * row.size) / largest}%`;
  const notes = [...clicks.map((text) => ["queued", text]), ...format.notes(row)];
  /** @type {(key: string, title: string | undefined, ...children: (Node | string)[]) => HTMLElement} */
  const cell = (key, title, ...children) => html("div", { role: "gridcell", class: `gw-${key}`, title }, ...children);
  return [
    cell("name", row.dropped ? `${row.name}: its name is gone` : row.name, html("span", {}, row.name)),
    cell("shape", row.shape, row.shape),
    cell("dtype", row.dtype, row.dtype),
    cell(
      "size",
      format.plural(row.size, "byte"),
      html("span", {}, format.size(row.size)),
      html("span", "gw-meter", bar),
    ),
    cell("location", undefined, html("span", `gw-dot gw-at-${row.location}`), location),
    cell(
      "notes",
      notes.map(([, text]) => text).join("; "),
      ...notes.map(([kind, text]) => html("span", `gw-tag gw-tag-${kind}`, text)),
    ),
    cell("made", undefined, row.parent ? "" : format.cell(row.madeIn)),
    cell("named", undefined, row.parent ? "" : format.cell(row.namedIn)),
  ];
}
