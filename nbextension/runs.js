// The runs of `%%gpu resume` cells, each with where it is and the age of its last save.

import { html } from "./dom.js";
import * as format from "./format.js";
import { SavedList } from "./saved-list.js";

/** @import { Store } from "./store.js" */
/** @import { Action, Run } from "./types" */

const TAGS = { running: "gw-tag-good", "cut short": "gw-tag-warning", finished: "", unreadable: "gw-tag-danger" };

export class Runs extends SavedList {
  /**
   * @param {Store} store
   * @param {(action: Action, id: string) => void} act
   */
  constructor(store, act) {
    super("Runs", store, act);
  }

  update() {
    const all = [...this.store.runs.values()].sort((a, b) => a.name.localeCompare(b.name));
    const aged = all.map((run) => ({ ...run, age: this.#age(run) }));
    this.show(aged, (run) => this.#item(run));
  }

  /**
   * While it runs, the seconds are what a crash would cost.
   * @param {Run} run
   */
  #age({ state, saved }) {
    const seconds = Math.max(this.store.now() - saved, 0);
    return state === "running" && seconds < 60 ? `${Math.floor(seconds)} s ago` : format.age(seconds);
  }

  /** @param {Run & { age: string }} run */
  #item({ id, name, state, where, size, location, hasSetAside, age }) {
    const aside = state === "finished" ? "The one that is set aside goes too." : "The one that is set aside stays.";
    const question = `Free the run ${name}? Its work is lost, and what it changed is put back. ${hasSetAside ? aside : ""}`;
    const place = ["running", "cut short"].includes(state) ? ` at ${where ?? "its start"}` : "";
    return html(
      "li",
      "gw-line",
      html("code", "gw-heading", name),
      html("span", `gw-tag ${TAGS[state]}`, state),
      html("span", {}, `saved ${age}${place}`),
      html("span", "gw-quiet", `${format.size(size)} · ${location}${hasSetAside ? " · an earlier one set aside" : ""}`),
      state !== "running" &&
        html("span", "gw-buttons gw-end", this.button(id, "free run", "Free", question, "Yes, free it")),
    );
  }
}
