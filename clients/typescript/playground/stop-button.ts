import type { Client } from "haip-gateway-client";
import type { AudioOutput } from "./audio-output.js";
import { getElement } from "./dom.js";
import type { Transcript } from "./transcript.js";

const REFRESH_INTERVAL_MS = 200;

/** Stop and Esc end playback and cancel the open runs. */
export function setUpStopButton(client: Client, output: AudioOutput, transcript: Transcript): void {
  const button = getElement("stop", HTMLButtonElement);
  const cancelledRuns = new WeakSet();
  const getCancellableRuns = () => client.openRuns.filter((run) => !cancelledRuns.has(run));
  const refreshButton = () => (button.disabled = getCancellableRuns().length === 0 && !output.isPlaying);

  button.onclick = () => {
    output.interrupt();
    for (const run of getCancellableRuns()) {
      cancelledRuns.add(run);
      run.cancel().catch(() => cancelledRuns.delete(run));
      transcript.showStopRequest(run.runId);
    }
    refreshButton();
    getElement("prompt", HTMLTextAreaElement).focus();
  };
  addEventListener("keydown", ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing && !document.querySelector("dialog[open]")) button.click();
  });
  client.on("answer", refreshButton);
  setInterval(refreshButton, REFRESH_INTERVAL_MS);
}
