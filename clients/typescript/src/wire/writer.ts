import { toBase64 } from "./bytes.js";
import type { Bytes, Frame, Payload } from "./frame.js";

/** A longer message may take more than one liveness timeout to upload on a slow link. */
export const LARGE_MESSAGE_LENGTH = 32 << 10;

/** A frame without its session header. */
export interface UnsequencedFrame {
  channel: Frame["channel"];
  type: Frame["type"];
  payload: Payload;
  runId?: string | undefined;
  threadId?: string | undefined;
  audio?: Bytes | undefined;
  /** @internal Its rejection does not fail the frames that it was enqueued with. */
  isOptional?: boolean;
}

export interface SessionHeader {
  id: string;
  session: string;
  seq: number;
  ack: number;
  ts: number;
}

/** One text message, and the binary message that must follow it, if any. */
export interface EncodedFrame {
  text: string;
  binary: Bytes | undefined;
}

/** UTF-16 code units of text plus bytes of audio: a cheap lower bound for the size on the wire. */
export function getEncodedLength({ text, binary }: EncodedFrame): number {
  return text.length + (binary?.length ?? 0);
}

export function encodeFrame(
  unsequencedFrame: UnsequencedFrame,
  header: SessionHeader,
  binaryAudio: boolean,
): EncodedFrame {
  const { audio, payload } = unsequencedFrame;
  const binary = binaryAudio ? audio : undefined;
  const text = JSON.stringify({
    id: header.id,
    session: header.session,
    seq: String(header.seq),
    ack: String(header.ack),
    ts: String(header.ts),
    channel: unsequencedFrame.channel,
    type: unsequencedFrame.type,
    payload: audio && !binary ? { ...payload, data: toBase64(audio) } : payload,
    run_id: unsequencedFrame.runId,
    thread_id: unsequencedFrame.threadId,
    bin_len: binary?.length,
    bin_mime: binary && payload.mime,
  });
  return { text, binary };
}
