// What the kernel sends. gpuws/_notebook/panel/encoding.py makes these; null means unavailable.

export type PartKind = "workspace" | "waiting" | "variable" | "cache" | "other" | "free";

export interface Device {
  index: number;
  name: string;
  total: number | null;
  utilisation: number | null;
  notes?: string[];
  parts: Record<PartKind, number | null>;
}

export interface Summary {
  backend: "cuda" | "host";
  devices: Device[];
  used: number;
  capacity: number | null;
  parked: number;
  pending: number;
  inRam: number;
  pinned: number;
  fatalError: string | null;
}

export interface Status {
  busy: boolean;
  cell: number | null;
}

export interface Row {
  id: string;
  name: string;
  shape: string;
  count: number;
  dtype: string;
  size: number;
  location: "device" | "host" | "parked" | "waiting" | "pending" | "cluster";
  /** The id of the dict or object that this is a member or part of. */
  parent?: string;
  /** Only an ordinary variable has one. */
  family?: string;
  isDict?: boolean;
  isObject?: boolean;
  onCluster?: boolean;
  chunks?: string;
  hasParts?: boolean;
  /** An object's parameters, buffers, optimizer state or other data. */
  isPart?: boolean;
  /** The optimizer whose state this is, where it is shown under the model. */
  countedIn?: string;
  /** Bytes that another entry counts. */
  shared?: number;
  copied?: number;
  torn?: boolean;
  unrecorded?: string;
  leftOut?: string;
  lacksVariable?: boolean;
  attachedFrom?: string;
  readers?: string;
  kept?: boolean;
  rescued?: boolean;
  atRisk?: string;
  outOfDate?: string;
  dropped?: boolean;
  parked?: boolean;
  onDisk?: boolean;
  device?: number;
  holders?: string[];
  moreHolders?: number;
  declaration?: string;
  madeIn?: number;
  namedIn?: number;
  expires?: string;
}

export type Usage = [workspace: number, other: number];

export interface Cell {
  serial: number;
  number: number | null;
  caption: string;
  before: Usage;
  after: Usage;
  samples: Usage[];
  peak: number | null;
  seconds: number | null;
}

export interface Holders {
  holders: { path: string; what: string; release: string }[];
  more: number;
  isPartial: boolean;
  note: string;
}

export interface HeatMap {
  index: string;
  low: string;
  high: string;
  /** From 0 to 255, or -1 where the value is not finite. */
  shades: number[][];
}

export interface Statistics {
  /** Which part of an object they are of. */
  part: string | null;
  minimum: string | null;
  maximum: string | null;
  mean: string | null;
  nans: number;
  infinities: number;
  histogram: number[];
  heatMap: HeatMap | null;
  ofMagnitudes: boolean;
}

export interface Checkpoint {
  id: string;
  label: string;
  names: string;
  size: number;
  /** By the kernel's clock, in seconds. */
  taken: number;
  location: "device" | "parked" | "host" | "disk";
  nonFinite: string;
  /** gpuws takes and drops it by itself, while a cell trains. */
  isAutomatic?: boolean;
}

export interface Run {
  id: string;
  name: string;
  state: "running" | "cut short" | "finished" | "unreadable";
  /** Of its last save. Null if that is at its start or its end. */
  where: string | null;
  /** By the kernel's clock, in seconds. */
  saved: number;
  size: number;
  location: "RAM" | "waiting" | "on disk";
  hasSetAside: boolean;
}

export type RowAction = "free" | "keep" | "unkeep" | "park" | "unpark" | "restore" | "refresh" | "statistics";
/** "discard" is a refresh that the user has agreed to, although it loses changes. */
export type Action = RowAction | "discard" | "holders" | "trim" | "checkpoint" | "rollback" | "drop" | "free run";

export interface Answer {
  text?: string;
  error?: string;
  /** Nothing was done, because it needs the user's yes to this. */
  question?: string;
  holders?: Holders;
  statistics?: Statistics;
  /** The last cell that had run when the holders or statistics were found. */
  cell?: number;
  /** The store's count of possible changes, when the answer came. */
  epoch?: number;
  at?: Date;
}

export type Message =
  | {
      type: "items";
      items: Record<string, Summary | Status | Row | Cell | Checkpoint | Run | boolean | null>;
      reset: boolean;
      more: boolean;
      after: number;
      serial: number;
      now: number;
    }
  | ({ type: "answer"; request: string } & Answer)
  | { type: "pong" };

interface Signal<Value> {
  connect(slot: (sender: unknown, value: Value) => void): void;
  disconnect(slot: (sender: unknown, value: Value) => void): void;
}

/** A widget's two-way line to the kernel. */
export interface Channel {
  on(event: string, callback: (message: Message) => void): void;
  send(message: object): void;
}

/** The part of anywidget's model that the panel uses. Some front ends lack what is optional. */
export interface Model extends Channel {
  get(name: "table_class" | "channel"): string;
  widget_manager?: {
    get_model?(id: string): Promise<Channel>;
    context?: { localPath: string };
    kernel?: { status?: string; statusChanged?: Signal<string>; disposed?: Signal<void> } | null;
  };
}
