import type { HaipError } from "../errors.js";
import type { UnsequencedFrame } from "../wire/writer.js";

/** A data frame, from the application's send until it is acknowledged or rejected. */
export interface OutgoingFrame extends UnsequencedFrame {
  id: string;
  /** The frame has a `seq`, so the gateway may have received it. */
  isSequenced: boolean;
  /** Only the first call has an effect. No `error` means that the gateway has stored the frame. */
  settle(error?: HaipError): void;
}

/** The id of the text message that a frame belongs to. */
export function getMessageId({ type, payload }: Pick<UnsequencedFrame, "type" | "payload">): string | undefined {
  return type.startsWith("MESSAGE_") ? String(payload.message_id) : undefined;
}
