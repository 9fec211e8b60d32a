// A list of saved work below the table. Each item is one line, with buttons that ask before they act.

import { button, html, redraw } from "./dom.js";
import * as format from "./format.js";
import { Question } from "./question.js";

/** @import { Store } from "./store.js" */
/** @import { Action } from "./types" */

export class SavedList {
  store;
  element;
  #act;
  #list = html("ul", { tabindex: -1 });
  #question = new Question(() => this.#list.focus({ preventScroll: true }));
  /** @type {string | undefined} The item that the question is about. */
  #askedOf;

  /**
   * @param {string} title
   * @param {Store} store
   * @param {(action: Action, id: string) => void} act
   */
  constructor(title, store, act) {
    this.store = store;
    this.#act = act;
    const attributes = { class: `gw-saved gw-${title.toLowerCase()}`, "aria-label": title };
    this.element = html("section", attributes, html("div", "gw-heading", title), this.#list, this.#question.element);
  }

  /** @returns {boolean} Whether there was a question to cancel. */
  escape() {
    return this.#question.cancel();
  }

  /**
   * @template {{ id: string }} Item
   * @param {Item[]} items They hold all that is shown of them, so a change in them is the sign to draw again.
   * @param {(item: Item) => HTMLElement} draw
   */
  show(items, draw) {
    const { connected } = this.store;
    if (!connected || !items.some(({ id }) => id === this.#askedOf)) this.#question.close();
    this.element.hidden = !items.length;
    const requests = items.map(({ id }) => this.store.requestsFor(id).map(({ action, queued }) => [action, queued]));
    redraw(this.#list, [items, requests, connected], () => items.map(draw));
  }

  /**
   * @param {string} id
   * @param {Action} action
   * @param {string} label
   * @param {string} question
   * @param {string} yes
   */
  button(id, action, label, question, yes) {
    const request = this.store.requestsFor(id).find((other) => other.action === action);
    /** @param {MouseEvent} event */
    const ask = (event) => {
      this.#askedOf = id;
      this.#question.ask(question, yes, () => this.#act(action, id), event.detail > 0);
    };
    return button(format.progress(label, request), ask, {
      "aria-disabled": Boolean(request) || !this.store.connected,
    });
  }
}
