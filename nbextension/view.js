// One view of the panel: its header and warnings, and the parts below them.

import { Checkpoints } from "./checkpoints.js";
import { Details } from "./details.js";
import { button, html, redraw, setAttributes } from "./dom.js";
import { ignoreRepeatedClicks, Settling } from "./double-clicks.js";
import * as format from "./format.js";
import { Notices } from "./notices.js";
import { Runs } from "./runs.js";
import { Table } from "./table.js";
import { Timeline } from "./timeline.js";
import { UsageBars } from "./usage.js";

/** @import { Store } from "./store.js" */
/** @import { Action } from "./types" */

const BACKENDS = { cuda: "cuda backend", host: "host backend" };
const DISCONNECTED =
  "The kernel has restarted or gone, and these figures are old. Run %gpu panel again, after loading the extension:";
const AGES_MS = 1000;

export class View {
  #store;
  #isDocked;
  #usage = new UsageBars();
  #timeline;
  #table;
  #details;
  #runs;
  #checkpoints;
  #notices = new Notices(
    () => this.#drawSoon(),
    () => this.#table.focus(),
  );
  /** @type {{ action: Action, row: string } | undefined} The click whose outcome the notices stand beside. */
  #lastClick;
  #settling = new Settling(() => this.#drawSoon());
  #frame = 0;
  #backend = html("span", { class: "gw-tag gw-backend", title: "The host backend is NumPy in RAM" });
  #status = html("span", "gw-status gw-end");
  #checkpoint = button("Checkpoint", () => this.#act("checkpoint"), { title: "Copy what is kept, to roll back to" });
  #trim = button("Trim", () => this.#act("trim"), { title: "Collect garbage, and give back every cache" });
  /** The owner may add buttons of its own. */
  buttons = html("span", "gw-buttons", this.#checkpoint, this.#trim);
  #warnings = html("div", { role: "alert" });
  #top = html("div");
  #content = html("div", "gw-content");
  #bottom = html("div");
  element = html(
    "div",
    "gw-panel tex2jax_ignore mathjax_ignore", // MathJax would typeset a name between dollar signs.
    html("div", "gw-line gw-header", html("span", "gw-brand", "gpuws"), this.#backend, this.#status, this.buttons),
    this.#warnings,
    this.#top,
    this.#content,
    this.#bottom,
  );

  /**
   * @param {Store} store
   * @param {boolean} isDocked
   */
  constructor(store, isDocked) {
    this.#store = store;
    this.#isDocked = isDocked;
    this.#timeline = new Timeline(store);
    this.#table = new Table(store, (id, toFree) => {
      if (id !== this.#details.id && this.#lastClick?.row === this.#details.id) this.#notices.clear();
      this.#details.open(id);
      if (id !== undefined) this.#draw();
      if (toFree) this.#details.askToFree(false);
      this.#drawSoon();
    });
    this.#details = new Details(store, (action, row) => this.#act(action, row));
    this.#runs = new Runs(store, (action, id) => this.#act(action, id));
    this.#checkpoints = new Checkpoints(store, (action, id) => this.#act(action, id));
    this.#table.inset.append(this.#details.element);
    this.#content.append(this.#usage.element, this.#timeline.element, this.#table.element);
    this.#content.append(this.#runs.element, this.#checkpoints.element);
    this.element.addEventListener("keydown", (event) => this.#onKey(event));
    ignoreRepeatedClicks(this.element);
  }

  /** @returns {() => void} Stops it. */
  start() {
    const unsubscribe = this.#store.subscribe(() => this.#drawSoon());
    const resizes = new ResizeObserver(() => this.#drawSoon());
    const ages = setInterval(() => {
      this.#runs.update();
      this.#checkpoints.update();
    }, AGES_MS);
    resizes.observe(this.element);
    this.#draw();
    return () => {
      unsubscribe();
      resizes.disconnect();
      clearInterval(ages);
      cancelAnimationFrame(this.#frame);
    };
  }

  /**
   * @param {Action} action
   * @param {string} row
   */
  async #act(action, row = "") {
    this.#notices.clear();
    if (action === "checkpoint") this.#settling.begin(); // A second one would displace the copy before.
    const answer = await this.#store.request(action, row);
    if (answer.question && row === this.#details.id) return this.#details.askToDiscard(row, answer.question);
    if (answer.question) answer.error = `${answer.question} Open its row, and choose Refresh again.`;
    this.#lastClick = { action, row };
    this.#notices.add(answer, this.element.matches(":focus-within"));
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    if (event.key === "Escape" && !this.#runs.escape() && !this.#checkpoints.escape() && !this.#details.escape()) {
      if (this.#details.element.hidden) return;
      this.#details.open(undefined);
      this.#table.focus();
      this.#draw();
    }
    // Jupyter would take a plain key for a command on the cell. Saving and running a cell stay its own.
    if (!event.ctrlKey && !event.metaKey && !(event.shiftKey && event.key === "Enter")) event.stopPropagation();
  }

  #drawSoon() {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      this.#draw();
    });
  }

  #draw() {
    const { summary, complete, connected } = this.#store;
    const focused = this.#content.querySelector(":focus");
    this.#drawHeader();
    this.#drawWarning();
    this.element.classList.toggle("gw-stale", !connected);
    this.#content.hidden = !complete;
    if (summary && complete) {
      this.#usage.update(summary);
      this.#timeline.update();
      this.#details.update();
      this.#table.update(this.#details.id);
      this.#runs.update();
      this.#checkpoints.update();
    }
    this.#placeNotices();
    // What had the focus has gone, as a row's buttons do when it is freed.
    if (focused && !this.#content.querySelector(":focus")?.getClientRects().length) this.#table.focus();
  }

  #placeNotices() {
    const { action, row } = this.#lastClick ?? {};
    let place = action === "trim" ? this.#top : this.#bottom;
    if (action === "checkpoint" && !this.#store.checkpoints.size) place = this.#top;
    if (row === this.#details.id && this.#table.hasInset)
      place = this.#details.element.hidden ? this.#table.inset : this.#details.outcomes;
    if (this.#notices.element.parentElement !== place) place.append(this.#notices.element);
  }

  #drawHeader() {
    const { summary, complete, connected, status, rows } = this.#store;
    const click = this.#store.slowRequest();
    const work = status.busy
      ? `running cell ${format.cell(status.cell)}`
      : click && `${format.atWork(click.action)} ${rows.get(click.row)?.name ?? ""}`;
    const state = !connected ? "disconnected" : !complete ? "connecting" : work ? "running" : "live";
    const label = state === "running" ? work : state;
    redraw(this.#status, label, () => [html("span", `gw-dot gw-is-${state}`), label]);
    this.#backend.hidden = !summary;
    redraw(this.#backend, summary?.backend, () => [summary && BACKENDS[summary.backend]]);
    this.#checkpoint.hidden = !hasKept(rows.values());
    this.#drawButton(this.#checkpoint, "checkpoint", "Checkpoint");
    this.#drawButton(this.#trim, "trim", "Trim");
  }

  /**
   * @param {HTMLElement} element
   * @param {Action} action
   * @param {string} label
   */
  #drawButton(element, action, label) {
    const { complete, connected } = this.#store;
    const request = this.#store.requestsFor("").find((other) => other.action === action);
    const text = format.progress(label, request);
    redraw(element, text, () => [text]);
    setAttributes(element, this.#settling.attributes(Boolean(request) || !connected || !complete));
  }

  #drawWarning() {
    const { summary, connected, complete } = this.#store;
    const fault = summary?.fatalError && `Fatal CUDA error (${summary.fatalError}). Restart the kernel.`;
    const warning = connected ? fault : complete && DISCONNECTED;
    const cell =
      !connected && html("pre", "gw-release", `%load_ext gpuws\n%gpu panel${this.#isDocked ? " --dock" : ""}`);
    redraw(this.#warnings, warning, () => [
      warning && html("div", "gw-notice gw-warning", html("span", {}, html("div", {}, warning), cell)),
    ]);
  }
}

/** @param {Iterable<import("./types").Row>} rows */
function hasKept(rows) {
  for (const row of rows) if (row.kept) return true;
  return false;
}
