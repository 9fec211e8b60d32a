// The browser's copy of the workspace, and the conversation with the kernel. All views of a panel share one.

/** @import { Action, Answer, Cell, Channel, Checkpoint, Message, Model, Row, Run, Status, Summary } from "./types" */

const HELLO_MS = 200;
const MOST_HELLOS = 4;
const PING_MS = 30_000;
const SILENCE_MS = 5_000;
const QUEUED_MS = 400;
const CHANGE_VALUES = ["refresh", "discard", "rollback", "free run"];
const ENDINGS = ["restarting", "autorestarting", "terminating", "dead"];

/** @typedef {{ action: Action, row: string, queued: boolean, isSlow: boolean, settle: (answer: Answer) => void }} Request */

export class Store {
  /** @type {Summary | null} */
  summary = null;
  /** @type {Status} */
  status = { busy: false, cell: null };
  /** @type {Map<string, Row>} */
  rows = new Map();
  /** @type {Map<string, Cell>} */
  cells = new Map();
  /** @type {Map<string, Checkpoint>} */
  checkpoints = new Map();
  /** @type {Map<string, Run>} */
  runs = new Map();
  /** @type {Map<string, Request>} */
  requests = new Map();
  /** Rises whenever a row comes, goes or changes. */
  rowsVersion = 0;
  /** Rises whenever values or holders may have changed: with each cell, and each click that changes them. */
  epoch = 0;
  connected = true;
  /** Whether the kernel has sent everything, and not only changes. */
  complete = false;
  /** Whether the user wants the dock. */
  docked = false;

  /** @type {Channel} */
  #channel;
  #onChange;
  #isClosed = false;
  #kernel;
  /** @type {Set<() => void>} */
  #views = new Set();
  #resetting = false;
  #serial = 0;
  #clockOffset = 0;
  /** Silence may pass, but the end of a kernel does not. */
  #ended = false;
  #silence = 0;
  #pings = setInterval(() => this.#ping(), PING_MS);
  #onVisible = () => this.#ping();
  #onKernelGone = () => {
    this.#ended = true;
    this.#disconnect();
  };
  /** @type {(sender: unknown, status: string) => void} */
  #onKernelStatus = (_, status) => (ENDINGS.includes(status) ? this.#onKernelGone() : undefined);

  /**
   * @param {Model} model
   * @param {() => void} onChange Unlike a view's subscription, it does not count as somebody looking.
   */
  constructor(model, onChange) {
    this.#channel = model;
    this.#onChange = onChange;
    model.on("msg:custom", (message) => this.#receive(message));
    // Not every front end gives these signs of a kernel's end. Without them, an unanswered ping tells.
    model.on("comm_live_update", this.#onKernelGone);
    this.#kernel = model.widget_manager?.kernel;
    this.#kernel?.statusChanged?.connect(this.#onKernelStatus);
    this.#kernel?.disposed?.connect(this.#onKernelGone);
    document.addEventListener("visibilitychange", this.#onVisible);
    this.#openChannel(model).finally(() => setTimeout(() => this.#greet(MOST_HELLOS), HELLO_MS));
  }

  /**
   * The widget's own line is dead if the page was slow to start it. widget.py says more.
   * @param {Model} model
   */
  async #openChannel(model) {
    const channel = await model.widget_manager?.get_model?.(model.get("channel")).catch(() => undefined);
    channel?.on("msg:custom", (message) => this.#receive(message));
    this.#channel = channel ?? model;
  }

  close() {
    this.#isClosed = true;
    this.#kernel?.statusChanged?.disconnect(this.#onKernelStatus);
    this.#kernel?.disposed?.disconnect(this.#onKernelGone);
    clearInterval(this.#pings);
    clearTimeout(this.#silence);
    document.removeEventListener("visibilitychange", this.#onVisible);
  }

  /**
   * @param {() => void} onChange
   * @returns {() => void} Ends the subscription.
   */
  subscribe(onChange) {
    this.#views.add(onChange);
    if (this.#views.size === 1) setTimeout(() => this.complete || this.#ping(), HELLO_MS);
    return () => this.#views.delete(onChange);
  }

  /**
   * @param {Action} action
   * @param {string} row The id of the very array that is shown.
   * @returns {Promise<Answer>}
   */
  request(action, row = "") {
    return new Promise((settle) => {
      if (!this.connected) return settle({ error: "The kernel is disconnected." });
      const id = Math.random().toString(36).slice(2); // Other browser tabs hear the answer too.
      const request = { action, row, queued: this.status.busy, isSlow: false, settle };
      this.requests.set(id, request);
      setTimeout(() => {
        request.queued ||= this.status.busy; // A cell may have begun just before the click.
        request.isSlow = true;
        this.#notify();
      }, QUEUED_MS);
      this.#send({ type: "click", request: id, action, row });
      this.#notify();
    });
  }

  /** @param {boolean} docked */
  setDocked(docked) {
    this.docked = docked;
    if (this.connected) this.#send({ type: "dock", docked });
    this.#notify();
  }

  /** A click that the kernel has been at work on for a while. */
  slowRequest() {
    return [...this.requests.values()].find(({ action, queued, isSlow }) => isSlow && !queued && action !== "holders");
  }

  /** The kernel's time, in seconds. */
  now() {
    return Date.now() / 1000 + this.#clockOffset;
  }

  /** @param {string} row */
  requestsFor(row) {
    return [...this.requests.values()].filter((request) => request.row === row);
  }

  /** @param {Message} message */
  #receive(message) {
    clearTimeout(this.#silence);
    this.connected = true;
    this.#ended = false;
    if (message.type === "answer") {
      const request = this.requests.get(message.request);
      if (CHANGE_VALUES.includes(request?.action ?? "")) this.epoch += 1;
      request?.settle({ ...message, epoch: this.epoch, at: new Date() });
      this.requests.delete(message.request);
    } else if (message.type === "items") {
      if (message.reset) this.#reset();
      else if (message.after !== this.#serial && (this.complete || this.#resetting)) this.#send({ type: "hello" });
      this.#serial = message.serial;
      this.#clockOffset = message.now - Date.now() / 1000;
      for (const [key, value] of Object.entries(message.items)) this.#apply(key, value);
      if (message.more) return;
      this.complete ||= this.#resetting;
      this.#resetting = false;
      if (!this.status.busy) for (const request of this.requests.values()) request.queued = false;
    }
    this.#notify();
  }

  #reset() {
    this.rows.clear();
    this.cells.clear();
    this.checkpoints.clear();
    this.runs.clear();
    this.rowsVersion += 1;
    this.#resetting = true;
  }

  /**
   * @param {string} key
   * @param {any} value Null if the item is gone.
   */
  #apply(key, value) {
    if (key === "summary") this.summary = value;
    else if (key === "docked") this.docked = value;
    else if (key === "status") {
      if (value.cell !== this.status.cell || (value.busy && !this.status.busy)) this.epoch += 1;
      this.status = value;
    } else if (key.startsWith("checkpoint:")) {
      if (value) this.checkpoints.set(key, value);
      else this.checkpoints.delete(key);
    } else if (key.startsWith("run:")) {
      if (value) this.runs.set(key, value);
      else this.runs.delete(key);
    } else if (key.startsWith("row:")) {
      const id = key.slice("row:".length);
      if (value) this.rows.set(id, { ...value, id });
      else this.rows.delete(id);
      this.rowsVersion += 1;
    } else if (value) this.cells.set(key, value);
    else this.cells.delete(key);
  }

  /**
   * A new panel is sent everything unasked. One in a slow or reloaded page has to ask, and may have to ask again: while
   * the page is still connecting, a message can be lost and the kernel can seem to have ended.
   * @param {number} tries
   */
  #greet(tries) {
    if (this.complete || this.#resetting || this.#isClosed || !tries) return;
    this.#ended = false;
    this.#ping();
    setTimeout(() => this.#greet(tries - 1), SILENCE_MS + HELLO_MS);
  }

  /** Also tells the kernel that somebody is looking, without which its updates stop between cells. */
  #ping() {
    if (this.#ended || this.#isClosed) return;
    if (this.complete && (!this.#views.size || document.hidden || this.status.busy)) return;
    this.#send({ type: this.complete ? "ping" : "hello" });
    clearTimeout(this.#silence);
    // A kernel that is at work answers late.
    const isAtWork = () => this.status.busy || this.requests.size || this.#kernel?.status === "busy";
    this.#silence = setTimeout(() => isAtWork() || this.#disconnect(), SILENCE_MS);
  }

  /** @param {object} message */
  #send(message) {
    try {
      this.#channel.send(message);
    } catch {
      this.#disconnect(); // The kernel has been shut down.
    }
  }

  #disconnect() {
    this.connected = false;
    for (const { settle } of this.requests.values()) settle({ error: "The kernel went away before it answered." });
    this.requests.clear();
    this.#notify();
  }

  #notify() {
    this.#onChange();
    for (const onChange of this.#views) onChange();
  }
}
