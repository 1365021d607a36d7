// `audio/pcm;rate=N;channels=C` is interleaved signed 16-bit little-endian samples.
// `audio/opus;channels=C` is one raw Opus packet in each chunk.
import { pcmRate } from "./pcm.js";

export const OPUS_MIME = "audio/opus";

/** The Web Audio API's limit. */
const MAX_CHANNELS = 32;

export interface AudioChunk {
  mime: string;
  bytes: Uint8Array;
  durationMs?: number | undefined;
}

/** The `channels` parameter of `mime`, by default 1. Undefined if it is out of range. */
export function getChannelCount(mime: string): number | undefined {
  const channelCount = Number(/;\s*channels=([^;]*)/i.exec(mime)?.[1] ?? 1);
  return Number.isInteger(channelCount) && channelCount >= 1 && channelCount <= MAX_CHANNELS ? channelCount : undefined;
}

/** Ogg files are also labelled `audio/opus`, so their signature is excluded. */
export function isOpusPacket({ mime, bytes }: AudioChunk): boolean {
  return /^audio\/opus\s*(;|$)/i.test(mime) && String.fromCharCode(...bytes.subarray(0, 4)) !== "OggS";
}

/** The declared duration, or else that of the PCM or Opus content. Undefined for other formats. */
export function getDurationMs(chunk: AudioChunk): number | undefined {
  if (chunk.durationMs !== undefined) return chunk.durationMs;
  if (isOpusPacket(chunk)) return getOpusDurationMs(chunk.bytes);
  const [rate, channelCount] = [pcmRate(chunk.mime), getChannelCount(chunk.mime)];
  return rate && channelCount ? (chunk.bytes.length * 1000) / (2 * channelCount * rate) : undefined;
}

/** Reads the table-of-contents byte (RFC 6716, section 3.1). */
function getOpusDurationMs([toc, frameCountByte = 0]: Uint8Array): number {
  if (toc === undefined) return 0;
  const [config, code] = [toc >> 3, toc & 3];
  const frameDurations = config < 12 ? [10, 20, 40, 60] : config < 16 ? [10, 20] : [2.5, 5, 10, 20];
  const frameCount = code === 3 ? frameCountByte & 63 : Math.min(code + 1, 2);
  return (frameDurations[config % frameDurations.length] ?? 0) * frameCount;
}
