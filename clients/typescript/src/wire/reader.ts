import { fromBase64, getUtf8Length } from "./bytes.js";
import { type Bytes, type Frame, asNumber, asObject, asString } from "./frame.js";

/**
 * Parses one socket's messages into frames. A malformed message is skipped, and the link requests the resulting gap.
 */
export class FrameReader {
  #pendingAudioFrame: Frame | undefined;

  read(message: string | Bytes): Frame | undefined {
    const pendingFrame = this.#pendingAudioFrame;
    this.#pendingAudioFrame = undefined;
    if (typeof message === "string") {
      try {
        return this.#readText(message);
      } catch {
        return undefined;
      }
    }
    if (pendingFrame?.cost !== message.length) return undefined;
    pendingFrame.audio = message;
    return pendingFrame;
  }

  #readText(text: string): Frame | undefined {
    const envelope = JSON.parse(text) as Record<string, unknown>;
    const seq = Number(envelope.seq);
    if (!Number.isSafeInteger(seq)) return undefined;
    const binaryLength = asNumber(envelope.bin_len);
    const frame: Frame = {
      id: asString(envelope.id) ?? "",
      session: asString(envelope.session) ?? "",
      seq,
      ack: asNumber(envelope.ack) ?? 0,
      ts: Number(envelope.ts),
      channel: asString(envelope.channel) ?? "SYSTEM",
      type: envelope.type as Frame["type"],
      payload: asObject(envelope.payload) ?? {},
      runId: asString(envelope.run_id),
      threadId: asString(envelope.thread_id),
      sender: asObject(envelope.sender) as Frame["sender"],
      audio: undefined,
      cost: binaryLength ?? getUtf8Length(text),
    };
    if (binaryLength !== undefined) {
      this.#pendingAudioFrame = frame;
      return undefined;
    }
    if (frame.type === "AUDIO_CHUNK") {
      frame.audio = fromBase64(asString(frame.payload.data) ?? "");
      frame.cost = frame.audio.length;
    }
    return frame;
  }
}
