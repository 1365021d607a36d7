const DEFAULT_RATE = 24_000;

export function pcmMime(rate: number): string {
  return `audio/pcm;rate=${rate}`;
}

/** Undefined for any other format. */
export function pcmRate(mime: string): number | undefined {
  if (!/^audio\/pcm\s*(;|$)/i.test(mime)) return undefined;
  return Number(/;\s*rate=(\d+)/i.exec(mime)?.[1] ?? DEFAULT_RATE);
}

export function encodePcm(samples: Float32Array): Uint8Array {
  const view = new DataView(new ArrayBuffer(samples.length * 2));
  samples.forEach((sample, index) => {
    view.setInt16(index * 2, Math.max(-32_768, Math.min(32_767, Math.round(sample * 32_768))), true);
  });
  return new Uint8Array(view.buffer);
}

/** Decodes a stream whose chunks may end in the middle of a sample, or between the channels of one. */
export class PcmDecoder {
  #remainder: Uint8Array = new Uint8Array();

  constructor(private readonly channelCount = 1) {}

  /** Returns interleaved samples, the same number for each channel. */
  decode(chunk: Uint8Array): Float32Array<ArrayBuffer> {
    const bytes = new Uint8Array(this.#remainder.length + chunk.length);
    bytes.set(this.#remainder);
    bytes.set(chunk, this.#remainder.length);
    const length = Math.floor(bytes.length / (2 * this.channelCount)) * this.channelCount;
    this.#remainder = bytes.slice(length * 2);
    const view = new DataView(bytes.buffer);
    return Float32Array.from({ length }, (_, index) => view.getInt16(index * 2, true) / 32_768);
  }
}
