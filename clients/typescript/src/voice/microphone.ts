import type { Client } from "../client/client.js";
import { newId } from "../wire/id.js";
import { type CaptureOptions, startCapture } from "./capture.js";
import { type UtteranceOptions, UtteranceSender, checkCodec } from "./utterance-sender.js";

export interface MicrophoneOptions extends CaptureOptions, UtteranceOptions {}

export interface Microphone {
  readonly messageId: string;
  /** Releases the microphone, sends the last samples and ends the utterance. */
  stop(): Promise<void>;
}

/** Streams the microphone to the agent as one utterance. Call it from a click or a key press. */
export async function startMicrophone(client: Client, options: MicrophoneOptions = {}): Promise<Microphone> {
  await checkCodec(options);
  const messageId = newId();
  const stop = await startCapture(options, (sampleRate) => new UtteranceSender(client, sampleRate, options, messageId));
  return { messageId, stop };
}
