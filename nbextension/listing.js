// Which rows the table lists, and in what order.

import { notes } from "./format.js";

/** @import { Row } from "./types" */

/** @typedef {{ key: string, label: string, meaning?: string, value: (row: Row) => string | number }} Column */

/** @param {Row} row */
const noteText = (row) =>
  notes(row)
    .map(([, text]) => text)
    .join(" ");

/** @type {Column[]} */
export const COLUMNS = [
  { key: "name", label: "Name", value: (row) => row.name },
  { key: "shape", label: "Shape", value: (row) => row.count },
  { key: "dtype", label: "Dtype", value: (row) => row.dtype },
  { key: "size", label: "Size", value: (row) => row.size },
  { key: "location", label: "Location", value: (row) => row.location },
  { key: "notes", label: "Notes", value: (row) => noteText(row) },
  { key: "made", label: "Made", meaning: "The cell that made it", value: (row) => row.madeIn ?? 0 },
  { key: "named", label: "Named", meaning: "The last cell that named it", value: (row) => row.namedIn ?? 0 },
];

const PARTS = ["parameters", "buffers", "optimizer state", "data"];
const collator = new Intl.Collator("en", { numeric: true });

/**
 * @param {string | number} a
 * @param {string | number} b
 */
function compare(a, b) {
  if (typeof a === "number" && typeof b === "number") return a - b;
  return Number(a === "") - Number(b === "") || collator.compare(String(a), String(b)); // Blanks go last.
}

/**
 * A row whose name is the filter comes first.
 * Ordinary variables come after the workspace's arrays, and members or parts after their dict or object.
 * @param {Iterable<Row>} rows
 * @param {{ column: Column, descending: boolean, filter: string, unfolded: Set<string> }} view
 */
export function list(rows, { column, descending, filter, unfolded }) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  /** @param {Row} row */
  const matches = (row) => {
    if (!words.length) return true;
    const text = `${row.name} ${row.shape} ${row.dtype} ${row.location} ${noteText(row)}`.toLowerCase();
    return words.every((word) => text.includes(word));
  };
  const wanted = words.join(" ");
  /** @param {Row} row */
  const isExact = (row) => Number(words.length > 0 && row.name.toLowerCase() === wanted);
  /** @param {Row[]} group */
  const sorted = (group) =>
    group
      .map((row) => ({ row, value: column.value(row) }))
      .sort(
        (a, b) =>
          isExact(b.row) - isExact(a.row) ||
          Number(Boolean(a.row.family)) - Number(Boolean(b.row.family)) ||
          (a.row.isPart ? PARTS.indexOf(a.row.name) - PARTS.indexOf(b.row.name) : 0) ||
          compare(a.value, b.value) * (descending ? -1 : 1) ||
          collator.compare(a.row.name, b.row.name),
      )
      .map(({ row }) => row);

  /** @type {Map<string | undefined, Row[]>} */
  const byParent = new Map();
  for (const row of rows) {
    if (!byParent.has(row.parent)) byParent.set(row.parent, []);
    byParent.get(row.parent)?.push(row);
  }
  return sorted(byParent.get(undefined) ?? []).flatMap((row) => {
    const members = byParent.get(row.id) ?? [];
    if (matches(row)) return unfolded.has(row.id) ? [row, ...sorted(members)] : [row];
    const found = members.filter(matches);
    return found.length ? [row, ...sorted(found)] : [];
  });
}
