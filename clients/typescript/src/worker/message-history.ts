import type { ConversationEvent } from "../session/events.js";
import { type Message, type Payload, type SenderIdentity, asString } from "../wire/frame.js";
import type { UnsequencedFrame } from "../wire/writer.js";

/** In UTF-16 code units; approximately the context that the gateway sends to a new worker. */
const MAX_CONTEXT_LENGTH = 256 << 10;
/** Counted for each message, so that empty messages are also evicted. */
const MESSAGE_OVERHEAD = 40;

interface Entry extends Message {
  /** False for a user message that has not ended. */
  isVisible: boolean;
  /** Only until a user message ends. */
  claims?: Payload | undefined;
}

export interface FinishedPrompt {
  /** The messages up to and including the prompt. */
  messages: Message[];
  claims: Payload | undefined;
}

/** A conversation's recent messages in the gateway's stored order, which is the order of their `MESSAGE_START`. */
export class MessageHistory {
  #entries: Entry[];
  readonly #incoming = new Map<string, Entry>();
  /** Each joins `#entries` at its barrier, because a user message that is still in flight may precede it. */
  readonly #outgoing = new Map<string, { entry: Entry; runId: string | undefined }>();

  /** `sendBarrier` calls back after the frames that the gateway stored before this end's next frame. */
  constructor(
    earlier: readonly Message[],
    private readonly agent: SenderIdentity,
    private readonly sendBarrier: (callback: () => void) => void,
  ) {
    this.#entries = earlier.map((message) => ({ ...message, isVisible: true }));
  }

  /** Must be called before `frame` is sent. */
  recordSent({ channel, type, payload, runId }: UnsequencedFrame): void {
    if (channel !== "AGENT" || !type.startsWith("MESSAGE_")) return;
    const id = String(payload.message_id);
    if (type === "MESSAGE_START") this.#startOutgoing(id, runId);
    const outgoing = this.#outgoing.get(id);
    if (outgoing) outgoing.entry.text += asString(payload.text) ?? "";
  }

  /** Returns a prompt for the end of a user message. */
  recordReceived(event: ConversationEvent): FinishedPrompt | undefined {
    if (event.type === "message-start" && event.role === "user") {
      const entry: Entry = {
        id: event.messageId,
        role: "user",
        text: "",
        sender: event.sender,
        claims: event.claims,
        isVisible: false,
      };
      this.#incoming.set(entry.id, entry);
      this.#append(entry);
    } else if (event.type === "text" || event.type === "message-end") {
      const entry = this.#incoming.get(event.messageId);
      if (entry && event.type === "message-end") return this.#finishIncoming(entry);
      if (entry && event.type === "text") entry.text += event.text;
    } else if (event.type === "run-cancel" || event.type === "run-end") {
      // The gateway discards a run's later frames, including the start of a message whose barrier is still pending.
      for (const [id, { runId }] of this.#outgoing) if (runId === event.runId) this.#outgoing.delete(id);
    }
    return undefined;
  }

  getAgentMessages(): Message[] {
    return this.#entries.filter(({ sender }) => sender.role === "agent");
  }

  #startOutgoing(id: string, runId: string | undefined): void {
    const entry: Entry = { id, role: "assistant", text: "", sender: this.agent, isVisible: true };
    this.#outgoing.set(id, { entry, runId });
    this.sendBarrier(() => {
      if (this.#outgoing.get(id)?.entry === entry) this.#append(entry);
    });
  }

  #finishIncoming(prompt: Entry): FinishedPrompt {
    const { claims } = prompt;
    prompt.claims = undefined;
    this.#incoming.delete(prompt.id);
    prompt.isVisible = true;
    this.#evictOldest();
    const preceding = this.#entries.slice(0, Math.max(0, this.#entries.indexOf(prompt)));
    const messages = [...preceding, prompt]
      .filter((entry) => entry.isVisible)
      .map(({ id, role, text, sender }) => ({ id, role, text, sender }));
    return { messages, claims };
  }

  #append(entry: Entry): void {
    this.#entries.push(entry);
    this.#evictOldest();
  }

  #evictOldest(): void {
    let length = 0;
    const index = this.#entries.findLastIndex(
      ({ text }) => (length += text.length + MESSAGE_OVERHEAD) > MAX_CONTEXT_LENGTH,
    );
    for (const { id } of this.#entries.splice(0, index + 1)) this.#outgoing.delete(id);
  }
}
