import { type Client, newId } from "haip-gateway-client";
import { type Call, startCall, startMicrophone } from "haip-gateway-client/voice";
import type { AudioOutput } from "./audio-output.js";
import type { ChannelPauses } from "./channel-pauses.js";
import { getElement } from "./dom.js";
import type { Transcript } from "./transcript.js";

const MIN_RECORDING_MS = 300;
const REPLY_TIMEOUT_MS = 3000;

const HINTS = {
  opening: "Waiting for the microphone. Allow it if the browser asks.",
  recording: "Recording. Release to finish.",
  tooShort: "Hold the button down while you speak.",
  listening: "Listening. Speak to interrupt the agent.",
  noReply: "No reply to your audio yet. This agent may accept only text.",
};

/** Hold to talk, and the open-microphone call. Only one of them has the microphone at a time. */
export class VoiceControls {
  readonly #talkButton = getElement("talk", HTMLButtonElement);
  readonly #callButton = getElement("call", HTMLButtonElement);
  readonly #hint = getElement("voice-hint", HTMLElement);
  /** Ends the current recording or call. */
  #stopCapture: (() => void) | undefined;
  #replyTimer: number | undefined;
  #hasReply = false;

  constructor(
    private readonly client: Client,
    private readonly output: AudioOutput,
    private readonly transcript: Transcript,
    private readonly pauses: ChannelPauses,
  ) {
    const [talkButton, callButton] = [this.#talkButton, this.#callButton];
    talkButton.onpointerdown = (event) => {
      talkButton.setPointerCapture(event.pointerId);
      void this.#runRecording();
    };
    talkButton.onkeydown = ({ key, repeat }) => {
      if (!repeat && (key === " " || key === "Enter")) void this.#runRecording();
    };
    const stopRecording = () => {
      if (talkButton.ariaPressed === "true") this.#stopCapture?.();
    };
    talkButton.onpointerup = talkButton.onpointercancel = talkButton.onkeyup = talkButton.onblur = stopRecording;
    // A long press on a phone opens the menu.
    talkButton.oncontextmenu = (event) => event.preventDefault();
    callButton.onclick = () => (this.#stopCapture ? this.#stopCapture() : void this.#runCall());

    client.on("event", (event) => {
      if ("role" in event && event.role === "user") return;
      this.#hasReply = true;
      if (this.#hint.textContent === HINTS.noReply) this.#showHint(this.output.isCapturing ? HINTS.listening : "");
    });
    client.on("state", ({ status }) => {
      if (status === "closed") this.#stopCapture?.();
    });
  }

  async #runRecording(): Promise<void> {
    if (this.output.isCapturing) return;
    const id = newId();
    let recordedMs = 0;
    const onChunk = (_: Float32Array, durationMs: number) => {
      recordedMs += durationMs;
      this.transcript.addVoice(id, "user", durationMs);
    };
    this.#talkButton.ariaPressed = "true";
    this.#callButton.disabled = true;
    this.#startUtterance(id);
    const wasOpened = await this.#runCapture(startMicrophone(this.client, { onChunk }), HINTS.recording, () => {
      this.#talkButton.ariaPressed = "false";
    });
    this.#callButton.disabled = false;
    if (wasOpened) this.#showHint(recordedMs < MIN_RECORDING_MS ? HINTS.tooShort : "");
    this.#endUtterance(id, recordedMs >= MIN_RECORDING_MS);
  }

  async #runCall(): Promise<void> {
    if (this.output.isCapturing) return;
    let id = "";
    this.#callButton.textContent = "Hang up";
    this.#callButton.classList.add("active");
    this.#talkButton.disabled = true;
    const call = startCall(this.client, {
      codec: "opus",
      onSpeechStart: (messageId) => this.#startUtterance((id = messageId)),
      onChunk: (_, durationMs) => this.transcript.addVoice(id, "user", durationMs),
      onSpeechEnd: (messageId) => this.#endUtterance(messageId, true),
      onError: ({ message }) => this.transcript.showNotice(`Cannot encode audio: ${message}`, true),
    });
    const wasOpened = await this.#runCapture(call, HINTS.listening, () => {
      this.#callButton.textContent = "Call";
      this.#callButton.classList.remove("active");
    });
    this.#talkButton.disabled = false;
    if (wasOpened) this.#showHint("");
  }

  /** Resolves when the microphone has been released, with false if it could not be opened. */
  async #runCapture(opening: Promise<Call>, hint: string, resetButton: () => void): Promise<boolean> {
    const stopRequested = new Promise<void>((resolve) => {
      this.#stopCapture = () => {
        this.#stopCapture = undefined;
        resetButton();
        resolve();
      };
    });
    this.output.isCapturing = true;
    this.#showHint(HINTS.opening);
    try {
      const capture = await opening;
      this.#showHint(hint);
      await stopRequested;
      await capture.stop();
      return true;
    } catch (error) {
      this.#stopCapture?.();
      this.#showHint(`No microphone: ${(error as Error).message}`, true);
      return false;
    } finally {
      this.output.isCapturing = false;
    }
  }

  #startUtterance(id: string): void {
    clearTimeout(this.#replyTimer);
    this.#hasReply = false;
    this.output.interrupt();
    // An echo would otherwise play over the user's speech.
    this.pauses.set("AUDIO_OUT", id, true);
  }

  #endUtterance(id: string, expectsReply: boolean): void {
    this.pauses.set("AUDIO_OUT", id, false);
    if (!expectsReply) return;
    this.#replyTimer = setTimeout(() => {
      const canReceive = this.client.state.status === "online" && !this.pauses.isPaused("AUDIO_OUT");
      if (!this.#hasReply && canReceive) this.#showHint(HINTS.noReply);
    }, REPLY_TIMEOUT_MS);
  }

  #showHint(text: string, isError = false): void {
    this.#hint.textContent = text;
    this.#hint.classList.toggle("error", isError);
  }
}
