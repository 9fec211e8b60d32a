// Figures as people read them. Sizes are written as the kernel writes them.

/** @import { Row } from "./types" */

/** @param {number | null} bytes */
export function size(bytes) {
  if (bytes === null) return "unavailable";
  if (Math.abs(bytes) < 1024) return `${bytes} B`;
  const units = ["KiB", "MiB", "GiB", "TiB"];
  let value = bytes / 1024;
  while (Math.abs(value) >= 1023.95 && units.length > 1) {
    value /= 1024;
    units.shift();
  }
  return `${value.toFixed(1)} ${units[0]}`;
}

/** @param {number} bytes */
export function change(bytes) {
  return bytes ? `${bytes > 0 ? "+" : "−"}${size(Math.abs(bytes))}` : "no change";
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 120 ? `${seconds.toFixed(1)} s` : `${Math.round(seconds / 60)} min`;
}

/** @param {number} seconds */
export function age(seconds) {
  if (seconds < 60) return "just now";
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min ago`;
  return seconds < 172_800 ? `${Math.floor(seconds / 3600)} hours ago` : `${Math.floor(seconds / 86_400)} days ago`;
}

/**
 * A button's label, while its click is on its way.
 * @param {string} label
 * @param {{ queued: boolean } | undefined} request
 */
export function progress(label, request) {
  return request?.queued ? `${label} queued` : request ? `${label}…` : label;
}

/** @type {Record<string, string>} */
const AT_WORK = {
  refresh: "refreshing",
  discard: "refreshing",
  restore: "restoring",
  park: "parking",
  unpark: "unparking",
  rollback: "rolling back",
  statistics: "computing",
  "free run": "freeing",
};

/**
 * What the kernel is doing while it carries out a click.
 * @param {string} action
 */
export const atWork = (action) => AT_WORK[action] ?? "working";

/**
 * @param {number} count
 * @param {string} noun
 */
export function plural(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number | null | undefined} number */
export function cell(number) {
  return number ? `[${number}]` : "";
}

/**
 * Whether its name is gone, and something still holds its memory.
 * @param {Row} row
 */
export function isHeld(row) {
  return Boolean(row.dropped) && row.location !== "pending";
}

/**
 * What is worth saying about a row, each remark with the kind that styles it. Tags go first, as the end may be cut off.
 * @param {Row} row
 * @returns {[kind: string, text: string][]}
 */
export function notes(row) {
  const holders = row.holders && `held by ${row.holders.join(", ")}${row.moreHolders ? ` +${row.moreHolders}` : ""}`;
  /** @type {[string, string | false | undefined][]} */
  const remarks = [
    ["danger", !row.parent && row.torn && "torn"],
    ["held", !row.parent && row.outOfDate && "out of date"],
    ["held", row.unrecorded && "unrecorded"],
    ["held", !row.parent && row.lacksVariable && "no variable"],
    ["kept", !row.parent && row.kept && "kept"],
    ["rescued", !row.parent && row.atRisk && "lost at a restart"],
    ["rescued", !row.parent && row.rescued && "rescued"],
    ["held", isHeld(row) && !row.isPart && (holders ?? "still held")],
    ["plain", !row.parent && row.attachedFrom && `from ${row.attachedFrom}`],
    ["plain", !row.parent && row.readers && `attached by ${row.readers}`],
    ["plain", !row.dropped && !row.parent && holders],
    ["plain", row.chunks],
    ["plain", row.location === "pending" && "awaits device work"],
    ["plain", row.location === "waiting" && row.parked && "parked"],
    ["plain", row.onDisk && "on disk"],
    ["plain", !row.parent && row.expires && `until ${row.expires}`],
    ["plain", row.countedIn && `counted in ${row.countedIn}`],
    ["plain", row.family],
  ];
  return remarks.flatMap(([kind, text]) => (text ? [[kind, text]] : []));
}
