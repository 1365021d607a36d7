import { type Payload, asObject, asString } from "../wire/frame.js";

export type ChatProtocol = "ai-sdk" | "ag-ui";

/** The members that the messages of both frameworks have. */
export interface ChatMessage {
  id: string;
  role: string;
}

/** A message that a request contains in full, because its base has no equal one. */
export interface Literal {
  /** Shared with the log: clone it before mutating it. */
  message: ChatMessage;
  index: number;
  /** The id of the preceding message. Undefined at index 0, and if it was copied from a base that was trimmed. */
  previousId: string | undefined;
}

export interface ChatRequest {
  /** Its `messages` is null if that member was the list. */
  body: Payload;
  literals: readonly Literal[];
  /** The ids of literals whose run had not ended when the page sent them. */
  partial: readonly string[];
  /** The id of the assistant message that the page writes the answer to. */
  answerId: string | undefined;
}

/** A range `[from, to)` of the base's list, or a literal. */
type ListItem = [number, number] | ChatMessage;

export interface StoredRequest extends ChatRequest {
  items: readonly ListItem[];
  base: StoredRequest | undefined;
  /** Its list can be rebuilt, so it can be a base. */
  isResolvable: boolean;
}

export interface RequestContent {
  /** What the framework's own client would post. */
  body: object;
  /** The page's list. */
  messages: readonly ChatMessage[];
  /** Ids that are not literals are ignored. */
  partial?: readonly string[] | undefined;
  answerId?: string | undefined;
}

/** Encodes and decodes request messages, whose lists are deltas. It caches one resolved list. */
export class RequestCodec {
  #cachedRequest: StoredRequest | undefined;
  #cachedList: ChatMessage[] = [];

  constructor(private readonly protocol: ChatProtocol) {}

  encode({ body, messages, partial, answerId }: RequestContent, base: StoredRequest | undefined): string {
    const baseList = base ? this.#resolveList(base) : [];
    const baseIndexes = new Map(baseList.map(({ id }, index) => [id, index]));
    const items: ListItem[] = [];
    const literalIds = new Set<string>();
    for (const message of messages) {
      const index = baseIndexes.get(message.id);
      baseIndexes.delete(message.id);
      const last = items.at(-1);
      if (index === undefined || JSON.stringify(baseList[index]) !== JSON.stringify(message)) {
        items.push(message);
        literalIds.add(message.id);
      } else if (Array.isArray(last) && last[1] === index) last[1]++;
      else items.push([index, index + 1]);
    }
    const bodyMessages = (body as Payload).messages;
    const hasList = bodyMessages === messages || JSON.stringify(bodyMessages) === JSON.stringify(messages);
    const partialIds = partial?.filter((id) => literalIds.has(id));
    return JSON.stringify({
      protocol: this.protocol,
      body: hasList ? { ...body, messages: null } : body,
      messages: items,
      partial: partialIds?.length ? partialIds : undefined,
      answer_id: answerId,
    });
  }

  encodeWithoutBase(request: StoredRequest): string {
    return this.encode({ ...request, messages: this.#resolveList(request) }, undefined);
  }

  /** Returns undefined for a request that is malformed or has another protocol. Any member can have written it. */
  decode(json: string, base: StoredRequest | undefined): StoredRequest | undefined {
    const { protocol, body, messages: items, partial, answer_id } = parseObject(json) ?? {};
    if (protocol !== this.protocol || !Array.isArray(items) || !items.every(isListItem)) return undefined;
    const baseList = base?.isResolvable ? this.#resolveList(base) : [];
    const literals: Literal[] = [];
    let length = 0;
    let previousId: string | undefined;
    let isResolvable = true;
    for (const item of items) {
      if (Array.isArray(item)) {
        length += item[1] - item[0];
        previousId = baseList[item[1] - 1]?.id;
        isResolvable &&= item[1] <= baseList.length;
      } else {
        literals.push({ message: item, index: length++, previousId });
        previousId = item.id;
      }
    }
    return {
      body: asObject(body) ?? {},
      literals,
      partial: Array.isArray(partial) ? partial.filter((id) => typeof id === "string") : [],
      answerId: asString(answer_id),
      items,
      base: base?.isResolvable ? base : undefined,
      // Repeated ranges would let a chain of small requests grow the list exponentially.
      isResolvable: isResolvable && length <= baseList.length + literals.length,
    };
  }

  /** The result is valid until the next call. */
  #resolveList(request: StoredRequest): readonly ChatMessage[] {
    const chain: StoredRequest[] = [];
    let ancestor: StoredRequest | undefined = request;
    for (; ancestor && ancestor !== this.#cachedRequest; ancestor = ancestor.base) chain.push(ancestor);
    let list = ancestor ? this.#cachedList : [];
    for (const { items } of chain.reverse()) list = applyItems(list, items);
    this.#cachedRequest = request;
    return (this.#cachedList = list);
  }
}

/** Reuses `list` for a leading prefix, so that the cost of a typical turn does not depend on the list's length. */
function applyItems(list: ChatMessage[], items: readonly ListItem[]): ChatMessage[] {
  const [first] = items;
  const prefixLength = Array.isArray(first) && first[0] === 0 ? first[1] : 0;
  const suffix = items
    .slice(prefixLength ? 1 : 0)
    .flatMap((item) => (Array.isArray(item) ? list.slice(...item) : item));
  list.length = prefixLength;
  for (const message of suffix) list.push(message);
  return list;
}

function isListItem(item: unknown): item is ListItem {
  if (!Array.isArray(item)) return typeof asObject(item)?.id === "string";
  return item.length === 2 && item.every(Number.isSafeInteger) && 0 <= item[0] && item[0] <= item[1];
}

/** Returns undefined unless `json` is a JSON object. */
export function parseObject(json: string): Payload | undefined {
  const value = parseJson(json);
  return Array.isArray(value) ? undefined : asObject(value);
}

/** Returns undefined for invalid JSON. */
export function parseJson(json: string): unknown {
  try {
    return JSON.parse(json);
  } catch {
    return undefined;
  }
}
