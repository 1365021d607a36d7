import type { UIMessage } from "ai";
import type { ChatRequest } from "../chat/request.js";
import type { Turn } from "../chat/turn.js";
import { isUIMessage } from "./messages.js";
import { TurnView } from "./turn-view.js";

/** One message of the page. */
export interface TranscriptEntry {
  id: string;
  /** The turn that introduced the message. Only its subject can change it. */
  readonly turn: Turn;
  /** The agent sent no id, so each page may know the message by another one. */
  isIdProvisional: boolean;
  /** The newest version that a page sent. */
  literal: UIMessage | undefined;
  /** `literal` is from this page. */
  isLiteralOwn: boolean;
  /** The turn that writes the message. Undefined if `literal` is the complete message. */
  answer: TurnView | undefined;
  /** A version that a page sent before it had all of `answer`. Only its tool outputs and approvals count. */
  responses: UIMessage | undefined;
}

export async function readEntryMessage(entry: TranscriptEntry): Promise<UIMessage | undefined> {
  return (await entry.answer?.readMessage(entry.id, entry.responses)) ?? entry.literal;
}

/** Folds turns into the messages that a page shows. */
export class Transcript {
  readonly #views = new WeakMap<Turn, TurnView>();

  constructor(private readonly clientTools: readonly string[]) {}

  /** Undefined unless `turn` has been passed to `listEntries`. */
  getView(turn: Turn): TurnView | undefined {
    return this.#views.get(turn);
  }

  /** Takes time linear in the number of messages: each event is read only once. */
  listEntries(turns: readonly Turn[]): TranscriptEntry[] {
    const list = new EntryList();
    for (const turn of turns) {
      if (turn.request) list.addLiterals(turn, turn.request);
      const continued = list.findOwnEntry(turn, turn.request?.answerId);
      const view = this.#views.get(turn) ?? new TurnView(turn, continued?.literal, this.clientTools);
      this.#views.set(turn, view);
      view.update();
      for (const message of view.plainMessages.values()) list.addPlainMessage(turn, message);
      if (view.chunks.length > 0 || !turn.isEnded) list.addAnswer(view, continued);
    }
    return list.entries;
  }
}

class EntryList {
  readonly entries: TranscriptEntry[] = [];
  /** An entry with a provisional id is here under every id that it has had. */
  readonly #entriesById = new Map<string, TranscriptEntry>();

  findOwnEntry(turn: Turn, id: string | undefined): TranscriptEntry | undefined {
    const entry = id === undefined ? undefined : this.#entriesById.get(id);
    return entry?.turn.subject === turn.subject ? entry : undefined;
  }

  addLiterals(turn: Turn, { literals, partial }: ChatRequest): void {
    const partialIds = new Set(partial);
    // The new messages at the end of a page's list follow the turns that this page has not seen.
    let trailingIndex = literals.length;
    for (let literal; (literal = literals[trailingIndex - 1]); trailingIndex--) {
      const isAdjacent = literal.index + 1 === (literals[trailingIndex]?.index ?? literal.index + 1);
      if (!isAdjacent || this.#findEntry(literal.message, literal.previousId)) break;
    }
    for (const [index, { message, previousId, index: listIndex }] of literals.entries()) {
      if (!isUIMessage(message)) continue;
      const entry = this.#findEntry(message, previousId);
      if (entry) {
        this.#entriesById.set(message.id, entry);
        if (entry.turn.subject === turn.subject) updateEntry(entry, turn, message, partialIds.has(message.id));
      } else if (index >= trailingIndex) this.#insertEntry(this.entries.length, turn, message.id, message);
      else {
        const position = listIndex === 0 ? 0 : (this.#findIndexAfter(previousId) ?? this.entries.length);
        this.#insertEntry(position, turn, message.id, message);
      }
    }
  }

  addPlainMessage(turn: Turn, message: UIMessage): void {
    if (!this.#entriesById.has(message.id)) this.#insertEntry(this.entries.length, turn, message.id, message);
  }

  addAnswer(view: TurnView, continued: TranscriptEntry | undefined): void {
    const { turn } = view;
    const knownId = view.messageId ?? turn.request?.answerId;
    // An id that belongs to another subject's message must not replace that message.
    const isAvailable = knownId !== undefined && (!this.#entriesById.has(knownId) || this.findOwnEntry(turn, knownId));
    const id = isAvailable ? knownId : turn.id;
    // If a continuation has a new id, a chat renames an earlier message, but keeps the last one beside its copy.
    let entry = this.findOwnEntry(turn, id) ?? (continued === this.entries.at(-1) ? undefined : continued);
    if (!entry) {
      entry = this.#insertEntry(this.entries.length, turn, id);
      entry.isIdProvisional = !isAvailable;
    }
    this.#entriesById.set(id, Object.assign(entry, { id, answer: view, responses: undefined }));
  }

  /** An unknown assistant message is the answer with a provisional id at the same position, if there is one. */
  #findEntry({ id, role }: { id: string; role: string }, previousId: string | undefined): TranscriptEntry | undefined {
    const entry = this.#entriesById.get(id);
    if (entry || role !== "assistant") return entry;
    const next = this.entries[this.#findIndexAfter(previousId) ?? -1];
    return next?.isIdProvisional ? next : undefined;
  }

  #findIndexAfter(id: string | undefined): number | undefined {
    const entry = id === undefined ? undefined : this.#entriesById.get(id);
    return entry && this.entries.lastIndexOf(entry) + 1;
  }

  #insertEntry(index: number, turn: Turn, id: string, literal?: UIMessage): TranscriptEntry {
    const entry = {
      id,
      turn,
      isIdProvisional: false,
      literal,
      isLiteralOwn: turn.isOwn,
      answer: undefined,
      responses: undefined,
    };
    this.entries.splice(index, 0, entry);
    this.#entriesById.set(id, entry);
    return entry;
  }
}

function updateEntry(entry: TranscriptEntry, turn: Turn, message: UIMessage, isPartial: boolean): void {
  entry.id = message.id;
  entry.literal = message;
  entry.isLiteralOwn = turn.isOwn;
  if (isPartial) entry.responses = message;
  else entry.answer = undefined;
}
