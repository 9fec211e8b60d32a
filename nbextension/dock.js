// Keeping the panel in sight beside a notebook, in JupyterLab and Notebook 7.
// A widget cannot reach the application, so the dock is laid over the notebook's edge, and dock.css moves the cells aside.

import { button, html } from "./dom.js";
import { View } from "./view.js";

/** @import { Store } from "./store.js" */

const NOTEBOOK = ".jp-NotebookPanel > .jp-Notebook";
const NARROWEST_WITH_SIDE = 900;
const REPLACED = "gw-replaced";

/**
 * The notebook that an output is in, if it can have a dock.
 * @param {Element} output
 * @returns {HTMLElement | null}
 */
export const notebookOf = (output) => output.closest(NOTEBOOK);

/**
 * The open notebook with this path. Where there are several, only their tabs' tooltips tell them apart.
 * @param {string} path
 * @returns {HTMLElement | null}
 */
export function notebookAt(path) {
  const open = [.../** @type {NodeListOf<HTMLElement>} */ (document.querySelectorAll(NOTEBOOK))];
  /** @param {HTMLElement} notebook */
  const hasPath = (notebook) => {
    const tab = document.querySelector(`.lm-TabBar-tab[data-id="${CSS.escape(notebook.parentElement?.id ?? "")}"]`);
    return tab?.getAttribute("title")?.split("\n")[1]?.endsWith(`: ${path}`);
  };
  return (open.length === 1 ? open[0] : open.find(hasPath)) ?? null;
}

export class Dock {
  #element = html("aside", { class: "gw-dock", "aria-label": "gpuws panel" });
  #resizes;
  #stopView;

  /**
   * @param {Store} store
   * @param {HTMLElement} notebook
   * @param {() => void} onClose
   */
  constructor(store, notebook, onClose) {
    // One from before a restart, or from before the extension was reloaded.
    notebook.parentElement?.querySelector(":scope > .gw-dock")?.dispatchEvent(new Event(REPLACED));
    this.#element.addEventListener(REPLACED, onClose);
    const view = new View(store, true);
    view.buttons.append(button("×", onClose, { "aria-label": "Close the dock", title: "Close the dock" }));
    this.#element.append(view.element);
    this.#fit(notebook);
    notebook.after(this.#element);
    this.#resizes = new ResizeObserver(() => requestAnimationFrame(() => this.#fit(notebook)));
    this.#resizes.observe(notebook, { box: "border-box" });
    this.#stopView = view.start();
  }

  /** @param {HTMLElement} notebook */
  #fit(notebook) {
    this.#element.dataset.edge = notebook.offsetWidth < NARROWEST_WITH_SIDE ? "bottom" : "right";
    this.#element.style.setProperty("--gw-dock-top", `${notebook.offsetTop}px`);
  }

  close() {
    this.#stopView();
    this.#resizes.disconnect();
    this.#element.remove();
  }
}
