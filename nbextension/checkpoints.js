// The checkpoints, newest first, each with its buttons.

import { button, html, redraw } from "./dom.js";
import * as format from "./format.js";
import { Question } from "./question.js";

/** @import { Store } from "./store.js" */
/** @import { Action, Checkpoint } from "./types" */

const PLACES = { device: "device", parked: "parked", host: "host RAM", disk: "on disk" };

export class Checkpoints {
  #store;
  #act;
  #list = html("ul", { tabindex: -1 });
  #question = new Question(() => this.#list.focus({ preventScroll: true }));
  /** @type {string | undefined} The checkpoint that the question is about. */
  #askedOf;
  element = html(
    "section",
    { class: "gw-checkpoints", "aria-label": "Checkpoints" },
    html("div", "gw-heading", "Checkpoints"),
    this.#list,
    this.#question.element,
  );

  /**
   * @param {Store} store
   * @param {(action: Action, id: string) => void} act
   */
  constructor(store, act) {
    this.#store = store;
    this.#act = act;
  }

  /** @returns {boolean} Whether there was a question to cancel. */
  escape() {
    return this.#question.cancel();
  }

  update() {
    const { connected } = this.#store;
    const all = [...this.#store.checkpoints.values()].sort((a, b) => b.taken - a.taken);
    if (!connected || !all.some(({ id }) => id === this.#askedOf)) this.#question.close();
    this.element.hidden = !all.length;
    const requests = all.map(({ id }) => this.#store.requestsFor(id).map(({ action, queued }) => [action, queued]));
    const ages = all.map((checkpoint) => this.#age(checkpoint));
    redraw(this.#list, [all, requests, ages, connected], () => all.map((checkpoint) => this.#item(checkpoint)));
  }

  /** @param {Checkpoint} checkpoint */
  #age({ taken }) {
    return format.age(this.#store.now() - taken);
  }

  /** @param {Checkpoint} checkpoint */
  #item(checkpoint) {
    const { label, names, size, location, nonFinite } = checkpoint;
    const place = this.#store.summary?.backend === "host" && location === "device" ? "RAM" : PLACES[location];
    const rollback = `Roll ${names} back to ${label}, taken ${this.#age(checkpoint)}? Later changes will be lost.`;
    const drop = `Drop ${label} (${format.size(size)})? It can no longer be rolled back to.`;
    return html(
      "li",
      "gw-line",
      html("code", "gw-heading", label),
      html("span", {}, names),
      html("span", "gw-quiet", `${format.size(size)} · ${place} · ${this.#age(checkpoint)}`),
      nonFinite && html("span", { class: "gw-tag gw-tag-danger", title: nonFinite }, "NaN or infinite"),
      html(
        "span",
        "gw-buttons gw-end",
        this.#button(checkpoint, "rollback", "Roll back", rollback, "Yes, roll back"),
        this.#button(checkpoint, "drop", "Drop", drop, "Yes, drop it"),
      ),
    );
  }

  /**
   * @param {Checkpoint} checkpoint
   * @param {Action} action
   * @param {string} label
   * @param {string} question
   * @param {string} yes
   */
  #button({ id }, action, label, question, yes) {
    const request = this.#store.requestsFor(id).find((other) => other.action === action);
    /** @param {MouseEvent} event */
    const ask = (event) => {
      this.#askedOf = id;
      this.#question.ask(question, yes, () => this.#act(action, id), event.detail > 0);
    };
    return button(format.progress(label, request), ask, {
      "aria-disabled": Boolean(request) || !this.#store.connected,
    });
  }
}
