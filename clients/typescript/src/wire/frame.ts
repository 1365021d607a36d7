import { HaipError } from "../errors.js";

const CONTROL_TYPES = [
  "HAI",
  "PING",
  "PONG",
  "ERROR",
  "REPLAY_REQUEST",
  "FLOW_UPDATE",
  "PAUSE_CHANNEL",
  "RESUME_CHANNEL",
] as const;

const DATA_TYPES = [
  "MESSAGE_START",
  "MESSAGE_PART",
  "MESSAGE_END",
  "AUDIO_CHUNK",
  "RUN_STARTED",
  "RUN_FINISHED",
  "RUN_CANCEL",
  "RUN_ERROR",
  "TOOL_CALL",
  "TOOL_UPDATE",
  "TOOL_DONE",
  "TOOL_CANCEL",
  "TOOL_LIST",
  "TOOL_SCHEMA",
] as const;

const EXTENSION_DATA_TYPES = ["EVENT", "MESSAGE_IMPORT", "TOOL_ASSIGN"] as const;

/** The types of HAIP 1.1.2. Requesting an extension implies accepting its types. */
export const FRAME_TYPES = [...CONTROL_TYPES, ...DATA_TYPES];

export type Extension = "sender" | "history_end" | "tool_assignment" | "chat";
export type ControlType = (typeof CONTROL_TYPES)[number] | "HISTORY_END";
export type DataType = (typeof DATA_TYPES)[number] | (typeof EXTENSION_DATA_TYPES)[number];
export type Channel = "USER" | "AGENT" | "SYSTEM" | "AUDIO_IN" | "AUDIO_OUT" | (string & {});
export type Payload = Record<string, unknown>;
export type Bytes = Uint8Array<ArrayBuffer>;

/** Who sent a frame. The gateway writes it, so a peer cannot forge it. */
export interface SenderIdentity {
  role: "user" | "agent" | "gateway";
  /** The `sub` of the sender's token, or a built-in agent's name. Absent for the gateway. */
  subject?: string | undefined;
}

/** A parsed envelope, with its audio attached. */
export interface Frame {
  id: string;
  session: string;
  seq: number;
  ack: number;
  ts: number;
  channel: Channel;
  type: ControlType | DataType;
  payload: Payload;
  runId: string | undefined;
  threadId: string | undefined;
  /** Absent on a control frame, a `MESSAGE_PART` and an `EVENT`. Only an agent receives `claims`. */
  sender?: (SenderIdentity & { claims?: Payload }) | undefined;
  audio: Bytes | undefined;
  /** The byte credit that the frame consumes. */
  cost: number;
}

/** The `capabilities` of the gateway's `HAI`. */
export interface Capabilities {
  binary_frames?: boolean;
  flow_control?: { initial_credit_messages?: number; initial_credit_bytes?: number };
  extensions?: string[];
  history_frames?: number;
  agent?: { name: string; connected: boolean };
  conversation?: { id: string; name: string; subject: string; messages?: Message[] };
}

export interface Message {
  id: string;
  role: "user" | "assistant";
  text: string;
  sender: SenderIdentity;
}

const dataTypes = new Set<string>([...DATA_TYPES, ...EXTENSION_DATA_TYPES]);

export function isData(type: string): boolean {
  return dataTypes.has(type);
}

export function isRunTerminal(type: string): boolean {
  return type === "RUN_FINISHED" || type === "RUN_ERROR";
}

export function getCapabilities(hello: Frame): Capabilities {
  return asObject(hello.payload.capabilities) ?? {};
}

export function parseError({ payload }: Frame): HaipError {
  return new HaipError(asString(payload.code) ?? "PROTOCOL_VIOLATION", asString(payload.message) ?? "");
}

// The gateway forwards payloads unmodified, so fields are parsed leniently.

export function asString(value: unknown): string | undefined {
  return typeof value === "string" ? value : undefined;
}

export function asNumber(value: unknown): number | undefined {
  const number = typeof value === "string" ? Number(value) : value;
  return typeof number === "number" && Number.isFinite(number) ? number : undefined;
}

export function asObject(value: unknown): Payload | undefined {
  return typeof value === "object" && value !== null ? (value as Payload) : undefined;
}
