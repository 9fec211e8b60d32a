// The question that comes before work is destroyed. It has a line of its own, so it is never under the pointer.

import { button, fill, html, reveal, setAttributes } from "./dom.js";
import { Settling } from "./double-clicks.js";

export class Question {
  element = html("div", { class: "gw-question", hidden: true });
  #settling = new Settling(() => this.#drawYes());
  /** @type {HTMLElement | undefined} */
  #yes;
  #onEnd;

  /** @param {() => void} onEnd Takes the focus back. */
  constructor(onEnd) {
    this.#onEnd = onEnd;
  }

  /**
   * @param {string} text
   * @param {string} yes
   * @param {() => void} onYes
   * @param {boolean} byPointer The page may scroll to show it, and so bring it under a second click after all.
   */
  ask(text, yes, onYes, byPointer) {
    const confirm = () => {
      this.close();
      onYes();
    };
    this.#yes = button(yes, confirm, { class: "gw-button gw-danger gw-solid" });
    const cancel = button("Cancel", () => this.close());
    fill(this.element, html("span", { role: "alert" }, text), html("span", "gw-buttons", this.#yes, cancel));
    if (byPointer) this.#settling.begin();
    this.#drawYes();
    this.element.hidden = false;
    cancel.focus({ preventScroll: true }); // A key that is pressed twice destroys nothing.
    reveal(this.element);
  }

  close() {
    const hadFocus = this.element.matches(":focus-within");
    this.element.hidden = true;
    fill(this.element);
    if (hadFocus) this.#onEnd();
  }

  /** @returns {boolean} Whether it was open. */
  cancel() {
    const wasOpen = !this.element.hidden;
    this.close();
    return wasOpen;
  }

  #drawYes() {
    if (this.#yes) setAttributes(this.#yes, this.#settling.attributes(false));
  }
}
