import type { EventOf } from "haip-gateway-client";
import { createElement } from "./dom.js";

export type ToolEvent = EventOf<"tool-call" | "tool-update" | "tool-done" | "tool-cancel">;

const STATUS_LABELS = { OK: "done", CANCELLED: "cancelled", ERROR: "failed" };

/** One tool call: its name and status, and on expansion its parameters and output. */
export class ToolCallView {
  readonly #name = createElement("code", "", "Tool");
  readonly #status = createElement("span", "tool-status");
  readonly #parameters = createElement("pre", "");
  readonly #output = createElement("pre", "");
  readonly #summary = createElement("summary", "", this.#name, this.#status);
  readonly root = createElement("details", "tool", this.#summary, this.#parameters, this.#output);
  #hasEnded = false;

  show(event: ToolEvent): void {
    if (event.type === "tool-call") {
      this.#name.textContent = event.tool;
      this.#parameters.textContent = formatValue(event.params);
      this.#showState("running", false);
    } else if (event.type === "tool-update") {
      this.#showState(event.progress === undefined ? "running" : `${event.progress}%`, false, event.partial);
    } else if (event.type === "tool-done") this.#showState(STATUS_LABELS[event.status], true, event.result);
    else this.#showState("cancelled", true, event.reason);
  }

  showRunEnd(): void {
    if (!this.#hasEnded) this.#showState("no result", true);
  }

  #showState(status: string, hasEnded: boolean, output?: unknown): void {
    this.#hasEnded = hasEnded;
    this.#status.textContent = this.root.dataset.status = status;
    if (output !== undefined) this.#output.textContent = formatValue(output);
  }
}

function formatValue(value: unknown): string {
  return typeof value === "string" ? value : JSON.stringify(value, null, 2);
}
