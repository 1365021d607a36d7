import { type Client, type HaipError, newId } from "haip-gateway-client";
import { getElement } from "./dom.js";
import type { Transcript } from "./transcript.js";
import type { PendingMessage, UnsentStore } from "./unsent-store.js";

/** The text box and Send. Text stays in `unsent` until the gateway has stored it. */
export class Composer {
  readonly #prompt = getElement("prompt", HTMLTextAreaElement);

  constructor(
    private readonly client: Client,
    private readonly transcript: Transcript,
    private readonly unsent: UnsentStore,
  ) {
    const form = getElement("composer", HTMLFormElement);
    const prompt = this.#prompt;
    prompt.value = unsent.draft;
    prompt.oninput = () => this.#saveText();
    prompt.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      const text = prompt.value;
      if (prompt.disabled || !text.trim()) return;
      prompt.value = "";
      this.#sendMessage({ messageId: newId(), runId: newId(), text });
      prompt.focus();
    };
    addEventListener("beforeunload", (event) => {
      const isSending = unsent.pending.length > 0 && client.state.status !== "closed";
      if (isSending || (!unsent.isSaved && unsent.text)) event.preventDefault();
    });
    this.#resendAfterJoin();
  }

  /** The box is enabled after the join, so that a new message cannot appear above the history. */
  #resendAfterJoin(): void {
    const startedRunIds = new Set<string | undefined>();
    const storedRunIds = new Set<string | undefined>();
    const removeEventListener = this.client.on("event", (event) => {
      startedRunIds.add(event.runId);
      if (event.type === "message-end" && event.role === "user") storedRunIds.add(event.runId);
    });
    const removeJoinListener = this.client.on("joined", () => {
      removeEventListener();
      removeJoinListener();
      for (const message of this.unsent.pending.splice(0)) {
        if (storedRunIds.has(message.runId)) continue;
        // The same ids let the gateway discard a duplicate, but a partly stored prompt cannot be restarted under them.
        const isPartlyStored = startedRunIds.has(message.runId);
        if (isPartlyStored) void this.client.cancel(message.runId);
        this.#sendMessage(isPartlyStored ? { ...message, messageId: newId(), runId: newId() } : message);
      }
      this.#saveText();
      this.#prompt.disabled = false;
      this.#prompt.focus();
    });
  }

  #sendMessage(message: PendingMessage): void {
    const { messageId, runId, text } = message;
    this.unsent.pending.push(message);
    this.#saveText();
    const { stored } = this.client.ask(text, { messageId, runId });
    this.transcript.showSentMessage(message, stored);
    stored.then(
      () => this.#removePending(message),
      (error: unknown) => {
        // After a close the message stays pending, and is sent after the next sign-in.
        if (this.client.state.status === "closed") return;
        if ((error as HaipError).code !== "DUPLICATE_MESSAGE") {
          this.#prompt.value = [text, this.#prompt.value].filter(Boolean).join("\n\n");
        }
        this.#removePending(message);
      },
    );
  }

  #removePending(message: PendingMessage): void {
    this.unsent.pending = this.unsent.pending.filter((other) => other !== message);
    this.#saveText();
  }

  #saveText(): void {
    this.unsent.draft = this.#prompt.value;
    this.unsent.save();
  }
}
