import type { EventOf } from "haip-gateway-client";
import { createElement } from "./dom.js";
import type { ToolCallView } from "./tool-call-view.js";

export interface RunContext {
  /** Shown while the agent produces no output. */
  waitingText: string;
  isAgentPaused: boolean;
}

/** An open run's status line, which stays directly below the run's latest item. */
export class RunView {
  readonly statusLine = createElement("p", "note run-status");
  readonly toolCalls: ToolCallView[] = [];
  isWaiting = true;
  isStopRequested = false;

  draw({ waitingText, isAgentPaused }: RunContext): void {
    let text = this.isWaiting ? waitingText : "";
    if (isAgentPaused) text = "AGENT is paused";
    // The end of a run is delivered after its paused frames.
    if (this.isStopRequested) text = isAgentPaused ? "Stop sent. Resume AGENT to receive the end." : "Stopping…";
    // An unchanged line is not rewritten, because a screen reader would announce it again.
    if (this.statusLine.textContent !== text) this.statusLine.textContent = text;
  }

  showEnd({ status, error, summary }: EventOf<"run-end">): void {
    for (const toolCall of this.toolCalls) toolCall.showRunEnd();
    const errorText = error ? `${error.code}: ${error.message}` : (summary ?? "The run failed");
    this.statusLine.textContent = status === "CANCELLED" ? "Stopped" : errorText;
    this.statusLine.classList.toggle("error", status === "ERROR");
    if (status === "OK") this.statusLine.remove();
  }
}
