import { type AudioChunk, getChannelCount, isOpusPacket } from "./format.js";
import { OpusDecoder } from "./opus.js";
import { PcmDecoder, pcmRate } from "./pcm.js";

/** Decodes consecutive chunks of one MIME type. PCM and Opus carry state from one chunk to the next. */
export class StreamDecoder {
  #pcm: PcmDecoder | undefined;
  #opus: OpusDecoder | undefined;

  constructor(private readonly context: BaseAudioContext) {}

  /** Undefined if the chunk completes no sample. Must not be called again until the promise has settled. */
  async decode(chunk: AudioChunk): Promise<AudioBuffer | undefined> {
    const { mime, bytes } = chunk;
    const channelCount = getChannelCount(mime);
    if (!channelCount) throw new RangeError(`the channels parameter of ${mime} is out of range`);
    if (bytes.length === 0) return undefined;
    if (isOpusPacket(chunk)) return (this.#opus ??= new OpusDecoder(channelCount)).decode(bytes);
    const sampleRate = pcmRate(mime);
    if (sampleRate === undefined) return this.context.decodeAudioData(bytes.slice().buffer);
    const samples = (this.#pcm ??= new PcmDecoder(channelCount)).decode(bytes);
    return samples.length ? deinterleaveSamples(samples, channelCount, sampleRate) : undefined;
  }

  close(): void {
    this.#opus?.close();
  }
}

function deinterleaveSamples(samples: Float32Array, numberOfChannels: number, sampleRate: number): AudioBuffer {
  const buffer = new AudioBuffer({ length: samples.length / numberOfChannels, numberOfChannels, sampleRate });
  for (let channel = 0; channel < numberOfChannels; channel++) {
    const channelSamples = samples.filter((_, index) => index % numberOfChannels === channel);
    buffer.copyToChannel(channelSamples, channel);
  }
  return buffer;
}
