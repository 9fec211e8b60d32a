// The checkpoints, newest first.

import { html } from "./dom.js";
import * as format from "./format.js";
import { SavedList } from "./saved-list.js";

/** @import { Store } from "./store.js" */
/** @import { Action, Checkpoint } from "./types" */

const PLACES = { device: "device", parked: "parked", host: "host RAM", disk: "on disk" };

export class Checkpoints extends SavedList {
  /**
   * @param {Store} store
   * @param {(action: Action, id: string) => void} act
   */
  constructor(store, act) {
    super("Checkpoints", store, act);
  }

  update() {
    const all = [...this.store.checkpoints.values()].sort((a, b) => b.taken - a.taken);
    const aged = all.map((checkpoint) => ({ ...checkpoint, age: format.age(this.store.now() - checkpoint.taken) }));
    this.show(aged, (checkpoint) => this.#item(checkpoint));
  }

  /** @param {Checkpoint & { age: string }} checkpoint */
  #item({ id, label, names, size, location, nonFinite, isAutomatic, age }) {
    const place = this.store.summary?.backend === "host" && location === "device" ? "RAM" : PLACES[location];
    const rollback = `Roll ${names} back to ${label}, taken ${age}? Later changes will be lost.`;
    const drop = `Drop ${label} (${format.size(size)})? It can no longer be rolled back to.`;
    return html(
      "li",
      "gw-line",
      html(isAutomatic ? "span" : "code", "gw-heading", label),
      html("span", {}, names),
      html("span", "gw-quiet", `${format.size(size)} · ${place} · ${age}`),
      nonFinite && html("span", { class: "gw-tag gw-tag-danger", title: nonFinite }, "NaN or infinite"),
      isAutomatic
        ? html("span", "gw-quiet gw-end", "what comes back after a crash")
        : html(
            "span",
            "gw-buttons gw-end",
            this.button(id, "rollback", "Roll back", rollback, "Yes, roll back"),
            this.button(id, "drop", "Drop", drop, "Yes, drop it"),
          ),
    );
  }
}
