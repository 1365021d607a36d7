import type { Role } from "../session/events.js";
import type { SenderIdentity } from "../wire/frame.js";

export interface ActiveRun {
  runId: string;
  /** ISO 8601. */
  acceptedAt: string;
}

export interface ConversationInfo {
  name: string;
  agent: string;
  /** The time of its last frame, in ISO 8601. */
  updatedAt: string;
  /** The start of its newest message. */
  preview: string;
  activeRun?: ActiveRun;
}

export interface ConversationPage {
  /** The most recently active first. */
  conversations: ConversationInfo[];
  /** Absent on the last page. */
  nextCursor?: string;
}

export interface NewMessage {
  /** A conversation stores only the first message with each id. */
  id: string;
  role: Role;
  text: string;
}

export interface StoredMessage extends NewMessage {
  sender: SenderIdentity;
  isStreaming?: boolean;
  /** It has ended before its sender finished it. */
  interrupted?: boolean;
}

export interface Transcript {
  messages: StoredMessage[];
  activeRun?: ActiveRun;
}

/** The body of a webhook. Verify its signature first, for example with the package `standardwebhooks`. */
export interface RunFinishedEvent {
  type: "run.finished";
  /** When the run ended, in ISO 8601. */
  timestamp: string;
  data: {
    /** Null for a shared conversation. */
    subject: string | null;
    conversation: string;
    agent: string;
    runId: string;
    outcome: "OK" | "CANCELLED" | "ERROR" | (string & {});
    error?: { code: string; message: string };
    messages: StoredMessage[];
    /** Messages of the run had been deleted or evicted when the event was built. */
    truncated?: boolean;
  };
}
