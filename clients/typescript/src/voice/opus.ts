import { type Deferred, createDeferred } from "../promises.js";

const BITRATE = 24_000;
const PACKET_MICROSECONDS = 20_000;
const DECODER_SAMPLE_RATE = 48_000;
const DECODE_TIMEOUT_MS = 5000;

export function getOpusEncoderConfig(sampleRate: number): AudioEncoderConfig {
  const opus = { frameDuration: PACKET_MICROSECONDS };
  return { codec: "opus", sampleRate, numberOfChannels: 1, bitrate: BITRATE, opus };
}

/** Encodes one mono stream as packets of 20 ms. */
export class OpusEncoder {
  readonly #encoder: AudioEncoder;
  #sampleCount = 0;

  constructor(
    private readonly sampleRate: number,
    onPacket: (packet: Uint8Array, durationMs: number) => void,
    onError: (error: Error) => void,
  ) {
    const output = (chunk: EncodedAudioChunk) => {
      const packet = new Uint8Array(chunk.byteLength);
      chunk.copyTo(packet);
      onPacket(packet, PACKET_MICROSECONDS / 1000);
    };
    this.#encoder = new AudioEncoder({ output, error: onError });
    this.#encoder.configure(getOpusEncoderConfig(sampleRate));
  }

  write(samples: Float32Array<ArrayBuffer>): void {
    if (this.#encoder.state === "closed") return;
    const data = new AudioData({
      format: "f32-planar",
      sampleRate: this.sampleRate,
      numberOfChannels: 1,
      numberOfFrames: samples.length,
      timestamp: Math.round((this.#sampleCount * 1e6) / this.sampleRate),
      data: samples,
    });
    this.#sampleCount += samples.length;
    this.#encoder.encode(data);
    data.close();
  }

  /** Emits the remaining packets and releases the encoder. Rejects if encoding has failed. */
  async end(): Promise<void> {
    await this.#encoder.flush();
    this.#encoder.close();
  }
}

/** Decodes one stream, a packet at a time: an error closes an `AudioDecoder`, which would discard any queued packets. */
export class OpusDecoder {
  #decoder: AudioDecoder | undefined;
  #output: Deferred<AudioData> | undefined;
  #timestamp = 0;

  constructor(private readonly channelCount: number) {}

  /** Must not be called again until the promise has settled. */
  async decode(packet: Uint8Array): Promise<AudioBuffer> {
    const output = (this.#output = createDeferred<AudioData>());
    if (this.#decoder?.state !== "configured") this.#decoder = this.#createDecoder();
    this.#decoder.decode(new EncodedAudioChunk({ type: "key", timestamp: this.#timestamp, data: packet }));
    const timer = setTimeout(() => {
      this.close();
      output.reject(new Error(`the Opus decoder produced no output within ${DECODE_TIMEOUT_MS} ms`));
    }, DECODE_TIMEOUT_MS);
    const data = await output.promise.finally(() => clearTimeout(timer));
    const { numberOfFrames: length, numberOfChannels, sampleRate } = data;
    const buffer = new AudioBuffer({ length, numberOfChannels, sampleRate });
    for (let planeIndex = 0; planeIndex < numberOfChannels; planeIndex++) {
      data.copyTo(buffer.getChannelData(planeIndex), { planeIndex, format: "f32-planar" });
    }
    this.#timestamp += data.duration;
    data.close();
    return buffer;
  }

  close(): void {
    if (this.#decoder?.state === "configured") this.#decoder.close();
  }

  #createDecoder(): AudioDecoder {
    const decoder = new AudioDecoder({
      output: (data) => this.#output?.resolve(data),
      error: (error) => this.#output?.reject(error),
    });
    decoder.configure({ codec: "opus", sampleRate: DECODER_SAMPLE_RATE, numberOfChannels: this.channelCount });
    return decoder;
  }
}
