import type { UIMessage } from "ai";
import { mergeToolResponses } from "../ai/messages.js";

export interface StoredMessage<Message> {
  message: Message;
  /** The chat's own version is current if it `sent` the message, or `streamed` it from its own request. */
  origin: "sent" | "streamed" | "remote";
  /** Called at the next merge. A message whose request was rejected leaves the log, but stays in the chat. */
  isRejected: () => boolean;
}

/** Applies the changes of the stored conversation to a chat's messages, and keeps the chat's local changes. */
export class MessageMerger<Message extends UIMessage> {
  /** The stored messages at the previous merge, by id. */
  #previous = new Map<string, Message>();
  #previousStored: readonly StoredMessage<Message>[] = [];
  readonly #initialIds: Set<string>;

  constructor(initialMessages: readonly Message[]) {
    this.#initialIds = new Set(initialMessages.map(({ id }) => id));
  }

  /** Treats the stored messages as initial ones, so that the chat keeps them after the conversation has expired. */
  forgetStored(): void {
    for (const id of this.#previous.keys()) this.#initialIds.add(id);
    this.#previous.clear();
  }

  /** Returns `local` itself if nothing has changed. */
  merge(local: Message[], stored: readonly StoredMessage<Message>[]): Message[] {
    const previous = this.#previous;
    for (const { message, isRejected } of this.#previousStored) if (isRejected()) previous.delete(message.id);
    const current = new Map(stored.map(({ message }) => [message.id, message]));
    const localById = new Map(local.map((message) => [message.id, message]));
    const { insertions, unsent } = this.#groupLocalMessages(local, current);
    const merged = insertions.get(undefined) ?? [];
    for (const { message, origin } of stored) {
      const localMessage = localById.get(message.id);
      // Another tab's edit may have removed a message from the chat after the chat sent it.
      const isCurrent = origin === "streamed" || (origin === "sent" && (!!localMessage || previous.has(message.id)));
      if (!isCurrent && message !== previous.get(message.id)) {
        // An app may store an answer under an id of its own.
        const isCopied = !localMessage && !previous.has(message.id) && this.#isInitialAnswer(merged.slice(-2), current);
        if (isCopied && message.role === "assistant") merged.pop();
        merged.push(localMessage ? mergeToolResponses(message, localMessage) : message);
      } else if (localMessage) merged.push(localMessage);
      merged.push(...(insertions.get(message.id) ?? []));
    }
    merged.push(...unsent);
    this.#previousStored = stored;
    this.#previous = current;
    return merged.length === local.length && merged.every((message, index) => message === local[index])
      ? local
      : merged;
  }

  /** Whether the second message is an initial one, which is not stored and answers a stored prompt. */
  #isInitialAnswer([prompt, answer]: Message[], current: Map<string, Message>): boolean {
    const isStoredPrompt = prompt?.role === "user" && current.has(prompt.id);
    return isStoredPrompt && answer?.role === "assistant" && this.#initialIds.has(answer.id) && !current.has(answer.id);
  }

  /**
   * Finds the messages that were never stored. `unsent` are the new ones at the end of the list. `insertions` has the
   * others, by the id of the preceding stored message.
   */
  #groupLocalMessages(
    local: Message[],
    current: Map<string, Message>,
  ): { insertions: Map<string | undefined, Message[]>; unsent: Message[] } {
    const isStored = ({ id }: Message) => current.has(id) || this.#previous.has(id);
    const unsentIndex = local.findLastIndex((message) => isStored(message) || this.#initialIds.has(message.id)) + 1;
    const insertions = new Map<string | undefined, Message[]>();
    let precedingId: string | undefined;
    for (const message of local.slice(0, unsentIndex)) {
      if (current.has(message.id)) precedingId = message.id;
      if (isStored(message)) continue;
      const group = insertions.get(precedingId) ?? [];
      group.push(message);
      insertions.set(precedingId, group);
    }
    return { insertions, unsent: local.slice(unsentIndex) };
  }
}
