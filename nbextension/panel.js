// The entry point that anywidget calls, once for each widget.

import { Store } from "./store.js";
import { View } from "./view.js";

/** @import { Model } from "./types" */

export default function panel() {
  /** @type {Store} */
  let store;
  return {
    /** @param {{ model: Model }} context */
    initialize({ model }) {
      store = new Store(model);
      return () => store.close();
    },
    /** @param {{ model: Model, el: HTMLElement }} context */
    render({ model, el }) {
      const view = new View(store, model.get("table_class"));
      el.classList.add("gw-host");
      el.append(view.element);
      return view.start();
    },
  };
}
