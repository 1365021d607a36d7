import type { Client, HaipError } from "haip-gateway-client";
import { Speaker } from "haip-gateway-client/voice";

/** `claim`: the sender starts to play. `capturing`: the sender refuses a claim, because its microphone is open. */
type TabMessage = "claim" | "capturing";

/** Plays audio only in the tab that was used last, so that no other tab plays into an open microphone. */
export class AudioOutput {
  /** Whether this tab's microphone is open. */
  isCapturing = false;
  readonly #otherTabs = new BroadcastChannel("haip-audio-output");
  #speaker: Speaker | undefined;

  constructor(client: Client, onError: (error: HaipError) => void) {
    const claimOutput = () => {
      if (!this.#speaker) this.#otherTabs.postMessage("claim" satisfies TabMessage);
      this.#speaker ??= new Speaker(client, { sampleRate: 16_000, onError });
      void this.#speaker.unlock();
    };
    // A touch counts as a user gesture only when it ends.
    for (const type of ["pointerdown", "pointerup", "keydown"]) addEventListener(type, claimOutput, { capture: true });
    this.#otherTabs.onmessage = ({ data }: MessageEvent<TabMessage>) => {
      if (!this.isCapturing) {
        this.#speaker?.close();
        this.#speaker = undefined;
      } else if (data === "claim") this.#otherTabs.postMessage("capturing" satisfies TabMessage);
    };
  }

  get isPlaying(): boolean {
    return this.#speaker?.playing ?? false;
  }

  interrupt(): void {
    this.#speaker?.interrupt();
  }
}
