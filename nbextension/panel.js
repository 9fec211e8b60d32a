// The entry point that anywidget calls, once for each widget. It decides where the panel is shown.

import { Dock, notebookAt, notebookOf } from "./dock.js";
import { button, html } from "./dom.js";
import { Store } from "./store.js";
import { View } from "./view.js";

/** @import { Model } from "./types" */

/** The outputs that show one widget, and its dock. The dock needs no output, as its cell may be far off screen. */
class Places {
  #model;
  #store;
  /** @type {Set<{ host: HTMLElement, panel: HTMLElement, note: HTMLElement, dockButton: HTMLElement }>} */
  #outputs = new Set();
  /** @type {Dock | undefined} */
  #dock;

  /** @param {Model} model */
  constructor(model) {
    this.#model = model;
    this.#store = new Store(model, () => this.#store.docked === Boolean(this.#dock) || this.#arrange());
  }

  close() {
    this.#dock?.close();
    this.#store.close();
  }

  /**
   * @param {HTMLElement} host
   * @returns {() => void} Takes the panel out of it.
   */
  showIn(host) {
    const view = new View(this.#store, false);
    const dockButton = button("Dock", () => this.#store.setDocked(true), {
      title: "Keep the panel in sight",
      hidden: true,
    });
    const note = html("div", { class: "gw-docked-note", hidden: true }, "The gpuws panel is docked.");
    const hideTable = html("style");
    view.buttons.append(dockButton);
    host.classList.add("gw-host");
    host.append(view.element, note, hideTable);
    const output = { host, panel: view.element, note, dockButton };
    this.#outputs.add(output);
    const attachments = new ResizeObserver(() => requestAnimationFrame(() => this.#arrange()));
    attachments.observe(host);
    // The static table shows wherever the panel cannot.
    const table = `.${CSS.escape(this.#model.get("table_class"))}`;
    const hideTableOnceLive = () => {
      if (this.#store.complete)
        hideTable.textContent ||= `${table}, .jp-OutputArea-child:has(${table}) { display: none !important; }`;
    };
    hideTableOnceLive();
    const stops = [view.start(), this.#store.subscribe(hideTableOnceLive), () => attachments.disconnect()];
    return () => {
      this.#outputs.delete(output);
      for (const stop of stops) stop();
    };
  }

  #notebook() {
    const shownIn = [...this.#outputs].map(({ host }) => notebookOf(host)).find(Boolean);
    const path = this.#model.widget_manager?.context?.localPath;
    return shownIn ?? (path === undefined ? null : notebookAt(path));
  }

  #arrange() {
    const store = this.#store;
    const notebook = store.docked && !this.#dock && this.#notebook();
    if (notebook) this.#dock = new Dock(store, notebook, () => store.setDocked(false));
    if (!store.docked) {
      this.#dock?.close();
      this.#dock = undefined;
    }
    for (const { host, panel, note, dockButton } of this.#outputs) {
      const canDock = Boolean(notebookOf(host));
      panel.hidden = canDock && Boolean(this.#dock);
      note.hidden = !panel.hidden;
      dockButton.hidden = !canDock;
    }
  }
}

export default function panel() {
  /** @type {Places} */
  let places;
  return {
    /** @param {{ model: Model }} context */
    initialize({ model }) {
      places = new Places(model);
      return () => places.close();
    },
    /** @param {{ el: HTMLElement }} context */
    render: ({ el }) => places.showIn(el),
  };
}
