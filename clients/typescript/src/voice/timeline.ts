/**
 * Schedules chunks, in seconds on the audio clock. Consecutive chunks are contiguous. After an underrun the first chunk
 * is delayed by `bufferSeconds`, which absorbs the jitter of the following ones.
 */
export class Timeline {
  /** The end time of the last scheduled chunk. */
  endsAt = 0;

  constructor(private readonly bufferSeconds: number) {}

  /** Returns the chunk's start time. */
  schedule(seconds: number, now: number, sampleRate: number): number {
    // A start between two samples would be interpolated, which clicks.
    if (this.endsAt <= now) this.endsAt = Math.ceil((now + this.bufferSeconds) * sampleRate) / sampleRate;
    const start = this.endsAt;
    this.endsAt += seconds;
    return start;
  }
}

export interface ScheduledChunk {
  start: number;
  seconds: number;
}

/** The played duration of a chunk, in seconds. */
export function getPlayedSeconds({ start, seconds }: ScheduledChunk, now: number): number {
  return Math.max(0, Math.min(seconds, now - start));
}
