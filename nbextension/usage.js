// A stacked bar for each device, with its legend and the figures that lie beside the device.

import { html, redraw } from "./dom.js";
import { size } from "./format.js";

/** @import { Device, PartKind, Summary } from "./types" */

/** @type {[kind: PartKind, label: string, meaning: string][]} */
const PARTS = [
  ["workspace", "Workspace", "Declared arrays and objects, and checkpoints, in whole blocks"],
  ["waiting", "Waiting", "Entries from before a restart"],
  ["variable", "Other arrays", "Arrays in this notebook that were not declared"],
  ["cache", "Pool caches", "Held for reuse by CuPy and PyTorch. Trim gives it back"],
  ["other", "Other use", "Other processes and libraries"],
  ["free", "Free", "What can still be allocated"],
];

/**
 * @param {string} label
 * @param {string} value
 * @param {string} meaning
 * @param {PartKind} [kind]
 */
function figure(label, value, meaning, kind) {
  return html(
    "div",
    { class: value === size(0) ? "gw-figure gw-zero" : "gw-figure", title: meaning },
    html("div", "gw-term", kind && html("span", `gw-swatch gw-part-${kind}`), label),
    html("div", value === "unavailable" ? "gw-unavailable" : "gw-amount", value),
  );
}

/**
 * @param {Device} device
 * @param {Summary} summary
 */
function deviceBlock({ index, name, total, utilisation, parts, notes = [] }, summary) {
  const shown = PARTS.filter(([kind]) => kind !== "waiting" || parts.waiting);
  const known = shown.reduce((sum, [kind]) => sum + (parts[kind] ?? 0), 0);
  const segments = shown
    .filter(([kind]) => parts[kind])
    .map(([kind, label]) => {
      const segment = html("span", { class: `gw-part-${kind}`, title: `${label}: ${size(parts[kind])}` });
      segment.style.width = `${(100 * (parts[kind] ?? 0)) / Math.max(total ?? 0, known)}%`;
      return segment;
    });
  const used = total === null || parts.free === null ? null : total - parts.free;
  const description = shown.map(([kind, label]) => `${label} ${size(parts[kind])}`).join(", ");
  const isCuda = summary.backend === "cuda";
  return html(
    "div",
    "gw-device",
    html(
      "div",
      "gw-line",
      html("span", "gw-heading", isCuda ? `GPU ${index} · ${name}` : name),
      html(
        "span",
        "gw-quiet",
        used === null ? `${size(total)}, use unavailable` : `${size(used)} of ${size(total)} in use`,
      ),
      isCuda &&
        html("span", "gw-quiet gw-end", `utilisation ${utilisation === null ? "unavailable" : `${utilisation}%`}`),
    ),
    html("div", { class: "gw-stack", role: "img", "aria-label": description }, ...segments),
    html(
      "div",
      "gw-legend",
      html(
        "div",
        "gw-figures",
        ...shown.map(([kind, label, meaning]) => figure(label, size(parts[kind]), meaning, kind)),
      ),
      index === summary.devices.at(-1)?.index && beside(summary),
    ),
    ...notes.map((note) => html("div", "gw-quiet", note)),
  );
}

/** @param {Summary} summary */
function beside({ parked, pinned, inRam, pending, used, capacity }) {
  return html(
    "div",
    "gw-figures gw-beside",
    capacity !== null && figure("Capacity", `${size(used)} of ${size(capacity)}`, "The cap on the workspace"),
    pending > 0 && figure("Pending", size(pending), "Goes back when earlier device work ends"),
    inRam > 0 && figure("In host RAM", size(inRam), "The buffers of objects that are not on a GPU"),
    figure("Parked", size(parked), "Moved off the device, at the same address"),
    figure("Pinned", size(pinned), "Page-locked host memory"),
  );
}

export class UsageBars {
  element = html("div", "gw-usage");

  /** @param {Summary} summary */
  update(summary) {
    redraw(this.element, summary, () => summary.devices.map((device) => deviceBlock(device, summary)));
  }
}
