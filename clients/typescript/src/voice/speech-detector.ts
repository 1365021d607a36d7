/** RMS levels, where 1 is full scale. */
const MIN_SPEECH_LEVEL = 0.015;
const SPEECH_TO_NOISE_RATIO = 3;
const MIN_NOISE_LEVEL = MIN_SPEECH_LEVEL / SPEECH_TO_NOISE_RATIO;
/** The noise estimate rises by this factor each second, and falls immediately. Pauses in speech keep it low. */
const NOISE_GROWTH_PER_SECOND = 1.6;
/** A shorter sound, such as a click, is not speech. */
const MIN_SPEECH_MS = 100;

/** Detects speech by its level above the background noise. */
export class SpeechDetector {
  #isSpeaking = false;
  #noiseLevel = MIN_NOISE_LEVEL;
  /** For how long the level has contradicted `#isSpeaking`. */
  #transitionMs = 0;

  /** Speech ends after `silenceMs` of silence. */
  constructor(private readonly silenceMs: number) {}

  /** Returns whether speech is in progress after this chunk. */
  processChunk(samples: Float32Array, durationMs: number): boolean {
    const level = Math.sqrt(samples.reduce((sum, sample) => sum + sample * sample, 0) / samples.length);
    const isLoud = level > this.#noiseLevel * SPEECH_TO_NOISE_RATIO;
    const maxNoiseLevel = this.#noiseLevel * NOISE_GROWTH_PER_SECOND ** (durationMs / 1000);
    this.#noiseLevel = Math.max(MIN_NOISE_LEVEL, Math.min(level, maxNoiseLevel));
    this.#transitionMs = isLoud === this.#isSpeaking ? 0 : this.#transitionMs + durationMs;
    if (this.#transitionMs >= (this.#isSpeaking ? this.silenceMs : MIN_SPEECH_MS)) {
      this.#isSpeaking = isLoud;
      this.#transitionMs = 0;
    }
    return this.#isSpeaking;
  }
}
