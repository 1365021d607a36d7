import type { Client } from "../client/client.js";
import { newId } from "../wire/id.js";
import { OPUS_MIME } from "./format.js";
import { OpusEncoder, getOpusEncoderConfig } from "./opus.js";
import { encodePcm, pcmMime } from "./pcm.js";

export interface UtteranceOptions {
  /** `opus` takes 24 kbit/s, against 256 for PCM at 16 kHz, and requires WebCodecs. Default `pcm`. */
  codec?: "pcm" | "opus";
  runId?: string;
  /** Called for each chunk as it is sent, such as for a level meter. */
  onChunk?: (samples: Float32Array, durationMs: number) => void;
  /** Called if the encoder fails. Default: `reportError`. */
  onError?: (error: Error) => void;
}

/** Rejects if this browser cannot encode `codec`. */
export async function checkCodec({ codec }: UtteranceOptions): Promise<void> {
  if (codec !== "opus") return;
  const support = "AudioEncoder" in globalThis && (await AudioEncoder.isConfigSupported(getOpusEncoderConfig(48_000)));
  if (!support || !support.supported)
    throw new Error('codec "opus" requires a WebCodecs Opus encoder, in a secure context (https:// or localhost)');
}

/** Encodes and sends one utterance on `AUDIO_IN`. */
export class UtteranceSender {
  readonly #opus: OpusEncoder | undefined;
  #hasSentAudio = false;

  constructor(
    private readonly client: Client,
    private readonly sampleRate: number,
    private readonly options: UtteranceOptions,
    readonly messageId = newId(),
  ) {
    if (options.codec !== "opus") return;
    const sendPacket = (packet: Uint8Array, durationMs: number) => this.#sendChunk(packet, OPUS_MIME, durationMs);
    this.#opus = new OpusEncoder(sampleRate, sendPacket, options.onError ?? reportError);
  }

  write(samples: Float32Array<ArrayBuffer>): void {
    const durationMs = (samples.length * 1000) / this.sampleRate;
    if (this.#opus) this.#opus.write(samples);
    else this.#sendChunk(encodePcm(samples), pcmMime(this.sampleRate), durationMs);
    this.options.onChunk?.(samples, durationMs);
  }

  async end(): Promise<void> {
    try {
      await this.#opus?.end();
    } catch {
      // `onError` has been called. The utterance lost audio, so it must not appear complete.
      return;
    }
    if (!this.#hasSentAudio) return;
    const payload = { message_id: this.messageId };
    void this.client.sendFrame({ channel: "AUDIO_IN", type: "MESSAGE_END", payload, runId: this.options.runId });
  }

  #sendChunk(bytes: Uint8Array, mime: string, durationMs: number): void {
    this.#hasSentAudio = true;
    void this.client.sendAudio(bytes, { mime, messageId: this.messageId, runId: this.options.runId, durationMs });
  }
}
