// The open row: its buttons, its declaration, its holders and its statistics.

import { button, html, redraw, reveal } from "./dom.js";
import { Settling } from "./double-clicks.js";
import * as format from "./format.js";
import { Question } from "./question.js";
import { drawStatistics } from "./statistics.js";

/** @import { Store } from "./store.js" */
/** @import { Action, Answer, Row, RowAction } from "./types" */

// Run All leaves no such gap, so no search is made between its cells.
const IDLE_MS = 300;

/** @type {Record<RowAction, [label: string, meaning: string]>} */
const BUTTONS = {
  statistics: ["Statistics", "Compute min, max, mean and a histogram"],
  refresh: ["Refresh", "Run its declaration again"],
  restore: ["Restore", "Bind its variable again"],
  keep: ["Keep", "Outlive its variable, and a restart"],
  unkeep: ["Unkeep", "Tie it to its variable again"],
  park: ["Park", "Move it off the device, at the same address"],
  unpark: ["Unpark", "Move it back"],
  free: ["Free", "Take it out of the workspace, and delete its variable"],
};

/**
 * @param {Row} row
 * @returns {RowAction[]}
 */
function actionsOf(row) {
  if (row.location === "pending") return [];
  /** @type {RowAction[]} */
  const looks =
    row.isDict || row.onCluster || (row.isObject && !row.hasParts) || (row.dropped && (row.isObject || row.isPart))
      ? []
      : ["statistics"];
  if (row.family || row.parent || row.dropped) return looks;
  if (row.outOfDate) looks.push("refresh");
  if (row.attachedFrom) return [...looks, "free"];
  if (row.location === "waiting" || row.lacksVariable) looks.push("restore");
  if (row.onDisk) return [...looks, "free"];
  if (row.onCluster) return [...looks, row.kept ? "unkeep" : "keep", "free"];
  return [...looks, row.kept ? "unkeep" : "keep", row.parked ? "unpark" : "park", "free"];
}

/** @param {Row} row */
function story(row) {
  if (row.family)
    return `An ordinary ${row.family}. %gpu keep ${row.name.split(", ")[0]} copies it into the workspace.`;
  if (row.onCluster && row.parent)
    return row.location === "waiting" ? "The worker has died. Its chunks wait for it to come back." : "";
  return [
    format.isHeld(row) && "Its name is gone, but its memory is still held.",
    row.location === "pending" && "It goes back when earlier device work ends.",
    row.location === "waiting" && `It is waiting from before a restart${row.expires ? `, until ${row.expires}` : ""}.`,
    row.onDisk && "It is on disk, and takes no memory until its declaration or Restore brings it back.",
    row.outOfDate && `It is out of date: ${row.outOfDate}.`,
    row.torn && "It may be torn: the kernel died in a cell that used it, and what that cell added is lost.",
    row.unrecorded && `A restart would lose its latest changes, as ${row.unrecorded}.`,
    row.leftOut && `A restart would lose ${row.leftOut}.`,
    row.lacksVariable && "Its variable was deleted or rebound, and the workspace still holds it.",
    row.attachedFrom && `It is attached read-only from ${row.attachedFrom}, and counts in none of the totals here.`,
    row.chunks && `It is on a cluster (${row.chunks}), and counts in none of the totals here.`,
    row.readers && `It is attached by ${row.readers}, and its memory goes back with its last holder.`,
    row.shared && `It shares ${format.size(row.shared)} more with another entry.`,
    row.copied && `${format.size(row.copied)} of it is held as a copy.`,
    row.atRisk && `It would be lost at a restart, as ${row.atRisk}.`,
    row.rescued && !row.isObject && "It was rescued from a crash, and may be half-written.",
    row.madeIn && `Made in cell ${format.cell(row.madeIn)}.`,
    row.namedIn && `Last named in cell ${format.cell(row.namedIn)}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

/**
 * @param {string} label
 * @param {(Node | string | false)[]} content
 */
const field = (label, ...content) => [html("div", "gw-label", label), html("div", "gw-value", ...content)];

export class Details {
  /** @type {string | undefined} The open row. */
  id;
  #store;
  #act;
  /** @type {Answer | undefined} */
  #holders;
  /** @type {Answer | undefined} */
  #statistics;
  /** The state of the row when its holders were asked for. */
  #holdersOf = "";
  #searchTimer = 0;
  #settling = new Settling(() => this.update());
  #title = html("div", "gw-title");
  #buttons = html("div", "gw-buttons gw-end");
  #question = new Question(() => [...this.#buttons.querySelectorAll("button")].at(-1)?.focus({ preventScroll: true }));
  #fields = html("div", "gw-fields");
  /** Where the outcome of a click on this row goes. */
  outcomes = html("div");
  element = html(
    "section",
    { class: "gw-details", "aria-label": "Details of the open row" },
    html("div", "gw-line", this.#title, this.#buttons),
    this.#question.element,
    this.outcomes,
    this.#fields,
  );

  /**
   * @param {Store} store
   * @param {(action: Action, row: string) => void} act Asks for a change, and reports its outcome.
   */
  constructor(store, act) {
    this.#store = store;
    this.#act = act;
  }

  /** @param {string | undefined} id */
  open(id) {
    if (id !== this.id) {
      this.#holders = this.#statistics = undefined;
      this.#holdersOf = "";
    }
    this.id = id;
    this.#question.close();
    this.update();
  }

  /** @param {boolean} byPointer */
  askToFree(byPointer) {
    const row = this.#store.rows.get(this.id ?? "");
    if (!row || !actionsOf(row).includes("free")) return;
    const text = `Free ${row.name} (${format.size(row.size)})? Its contents will be lost.`;
    this.#question.ask(text, "Yes, free it", () => this.#act("free", row.id), byPointer);
  }

  /**
   * @param {string} id
   * @param {string} text
   */
  askToDiscard(id, text) {
    this.#question.ask(text, "Yes, refresh it", () => this.#act("discard", id), true);
  }

  /** @returns {boolean} Whether there was a question to cancel. */
  escape() {
    return this.#question.cancel();
  }

  update() {
    const row = this.#store.rows.get(this.id ?? "");
    this.element.hidden = !row;
    if (!row) return;
    this.#keepHoldersCurrent(row);
    const { connected, status } = this.#store;
    const requests = this.#store.requestsFor(row.id).map(({ action, queued }) => ({ action, queued }));
    if (!connected || !actionsOf(row).includes("free")) this.#question.close();
    redraw(this.#title, row, () => [
      html("code", "gw-heading", row.name),
      html(
        "span",
        "gw-quiet",
        [row.isDict ? "" : row.dtype, row.shape, format.size(row.size)].filter(Boolean).join(" · "),
      ),
    ]);
    const pressed = requests.filter(({ action }) => action !== "holders");
    redraw(this.#buttons, [row.id, actionsOf(row), pressed, this.#settling.isOn, connected], () =>
      actionsOf(row).map((action) => this.#button(action, row)),
    );
    const declaration = row.isPart ? "" : (this.#store.rows.get(row.parent ?? "") ?? row).declaration;
    const [holders, statistics] = [this.#holders, this.#statistics];
    const holdersQueued = !holders && status.busy;
    const old = [holders, statistics].map((answer) => this.#isOld(answer));
    redraw(this.#fields, [row, declaration, holders, holdersQueued, statistics, old], () => [
      story(row) && html("p", "gw-story", story(row)),
      ...(declaration ? field("Declaration", html("pre", {}, declaration)) : []),
      ...field(
        "Held by",
        this.#dated(holders, this.#drawHolders(holdersQueued, row), () => this.#askForHolders(row)),
      ),
      ...(statistics ? field("Values", this.#drawValues(statistics, row)) : []),
    ]);
  }

  /**
   * @param {Answer} answer
   * @param {Row} row
   */
  #drawValues(answer, row) {
    const { statistics, error, at } = answer;
    if (!statistics) return html("span", { class: "gw-failure", role: "alert" }, error);
    if (!row.attachedFrom) return this.#dated(answer, drawStatistics(statistics));
    // No message tells of a write by its owner.
    const mark = `as of ${at?.toLocaleTimeString()}; its owner may have changed it since`;
    return html("div", "gw-old", html("span", "gw-tag gw-tag-held", mark), drawStatistics(statistics));
  }

  /** @param {Answer | undefined} answer */
  #isOld(answer) {
    return answer?.cell !== undefined && answer.epoch !== this.#store.epoch;
  }

  /**
   * Mark what was found before a later cell, or a rollback, could have changed it.
   * @param {Answer | undefined} answer
   * @param {HTMLElement} content
   * @param {() => void} [findAgain]
   */
  #dated(answer, content, findAgain) {
    if (!this.#isOld(answer)) return content;
    const mark = html("span", "gw-tag gw-tag-held", `as of cell ${format.cell(answer?.cell)}; may have changed`);
    return html("div", "gw-old", html("div", "gw-line", mark, findAgain && button("Search again", findAgain)), content);
  }

  /** @param {Row} row */
  #keepHoldersCurrent(row) {
    const { status, epoch, connected } = this.#store;
    const state = holderState(row);
    // Any message runs IPython's execution hooks, and a mere look should not do that under a running cell.
    if (status.busy || !connected) {
      clearTimeout(this.#searchTimer);
      this.#searchTimer = 0;
    } else if (!this.#holdersOf) this.#askForHolders(row);
    // A search that found nothing went through the whole heap, which is too slow to repeat after every cell.
    else if (state !== this.#holdersOf || (this.#holders?.holders?.holders.length && this.#holders.epoch !== epoch)) {
      this.#searchTimer ||= setTimeout(() => {
        this.#searchTimer = 0;
        const now = this.#store.rows.get(this.id ?? "");
        if (now && !this.#store.requestsFor(now.id).some(({ action }) => action === "holders"))
          this.#askForHolders(now);
      }, IDLE_MS);
    }
  }

  /** @param {Row} row */
  async #askForHolders(row) {
    this.#holdersOf = holderState(row);
    const answer = await this.#store.request("holders", row.id);
    if (row.id !== this.id) return;
    this.#holders = answer;
    this.update();
  }

  /** @param {Row} row */
  async #askForStatistics(row) {
    const answer = await this.#store.request("statistics", row.id);
    if (row.id !== this.id) return;
    this.#statistics = answer;
    this.update();
    if (this.element.matches(":focus-within")) reveal(this.element);
  }

  /**
   * @param {RowAction} action
   * @param {Row} row
   */
  #button(action, row) {
    const [label, title] = BUTTONS[action];
    const request = this.#store
      .requestsFor(row.id)
      .find((other) => (other.action === "discard" ? "refresh" : other.action) === action);
    /** @param {MouseEvent} event */
    const onClick = (event) => {
      if (action === "free") return this.askToFree(event.detail > 0);
      this.#question.close();
      if (action === "statistics") return this.#askForStatistics(row);
      this.#settling.begin();
      this.#act(action, row.id);
    };
    return button(format.progress(label, request), onClick, {
      title,
      class: action === "free" ? "gw-button gw-danger" : "gw-button",
      ...this.#settling.attributes(Boolean(request) || !this.#store.connected),
    });
  }

  /**
   * @param {boolean} queued
   * @param {Row} row
   */
  #drawHolders(queued, row) {
    if (!this.#holders) return html("span", "gw-quiet", queued ? "The search waits for the cell to end" : "Searching…");
    const { error, holders: found } = this.#holders;
    if (!found?.holders.length) return html("span", "gw-quiet", error ?? found?.note);
    const items = found.holders.map(({ path, what, release }) =>
      html(
        "li",
        {},
        html("code", {}, path),
        html("span", "gw-quiet", ` (${what}), released by `),
        html("code", "gw-release", release),
      ),
    );
    const { name } = this.#store.rows.get(row.id.split("/")[0]) ?? row;
    return html(
      "ul",
      {},
      ...items,
      found.more > 0 && html("li", "gw-quiet", `and ${found.more} more`),
      found.isPartial &&
        html("li", "gw-quiet", `%gpu why --deep ${name.split(", ")[0]} searches very large variables too.`),
    );
  }
}

/** @param {Row} row */
function holderState(row) {
  const { id, kept, dropped, location, name, lacksVariable, holders, readers } = row;
  return JSON.stringify([id, kept, dropped, location, name, lacksVariable, holders, readers]);
}
