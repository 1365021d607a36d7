import { splitText } from "../session/message-writer.js";
import { newId } from "../wire/id.js";
import type { UnsequencedFrame } from "../wire/writer.js";

/** In UTF-16 code units. Even fully escaped, an import stays under the frame limit. */
const MAX_IMPORT_LENGTH = 128 << 10;
/** The oldest imports past these limits are dropped, to leave the request most of the send queue. */
const MAX_IMPORT_COUNT = 5000;
const MAX_TOTAL_IMPORT_LENGTH = 4 << 20;

/** A finished message that the page has and the gateway lacks. */
export interface ImportedMessage {
  role: "user" | "assistant";
  text: string;
}

/** One turn of the `chat` extension. */
export interface RequestOptions {
  runId: string;
  base: string | undefined;
  supersedes: string | undefined;
  imports: readonly ImportedMessage[];
  prompt: string | undefined;
  /** The text of the request message. */
  json: string;
}

/** The frames that precede a turn's messages. */
export function buildOpeningFrames({ runId, base, supersedes, imports, prompt }: RequestOptions): UnsequencedFrame[] {
  const chat = { base, supersedes, has_prompt: prompt !== undefined };
  const recent = imports.slice(-MAX_IMPORT_COUNT);
  let length = 0;
  const start = recent.findLastIndex(({ text }) => (length += text.length) > MAX_TOTAL_IMPORT_LENGTH) + 1;
  const importFrames = recent.slice(start).flatMap(({ role, text }) =>
    splitText(text, MAX_IMPORT_LENGTH).map((part): UnsequencedFrame => {
      const payload = { message_id: newId(), role, text: part };
      return { channel: "USER", type: "MESSAGE_IMPORT", payload, runId, isOptional: true };
    }),
  );
  return [{ channel: "SYSTEM", type: "RUN_STARTED", payload: { chat }, runId }, ...importFrames];
}
