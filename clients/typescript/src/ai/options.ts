import type { ChatTransport, HttpChatTransportInitOptions, UIMessage } from "ai";
import type { ClientOptions } from "../client/client.js";

export interface HaipChatTransportOptions<Message extends UIMessage = UIMessage>
  extends
    Omit<ClientOptions, "conversation" | "history">,
    Pick<HttpChatTransportInitOptions<Message>, "body" | "prepareSendMessagesRequest"> {
  /** A worker's tools that the app executes, in `onToolCall` or by asking the user. Others are only displayed. */
  clientTools?: readonly string[];
}

export type SendOptions<Message extends UIMessage> = Parameters<ChatTransport<Message>["sendMessages"]>[0];

let hasReportedHeaders = false;

/** The body that `DefaultChatTransport` would post. */
export async function buildRequestBody<Message extends UIMessage>(
  options: HaipChatTransportOptions<Message>,
  { chatId: id, messages, trigger, messageId, headers, metadata, ...request }: SendOptions<Message>,
): Promise<object> {
  const baseBody: unknown = await (typeof options.body === "function"
    ? (options.body as () => unknown)()
    : options.body);
  const body = { ...(baseBody as object | undefined), ...request.body };
  const prepared = await options.prepareSendMessagesRequest?.({
    api: String(options.url),
    id,
    messages,
    body,
    headers: Object.fromEntries(new Headers(headers)),
    credentials: undefined,
    requestMetadata: metadata,
    trigger,
    messageId,
  });
  const headerNames = [...new Headers(prepared?.headers ?? headers).keys()];
  if (headerNames.length > 0 && !hasReportedHeaders) {
    hasReportedHeaders = true;
    console.warn(
      `HaipChatTransport does not send headers (${headerNames.join(", ")}): use body, or the token's claims`,
    );
  }
  return prepared?.body ?? { ...body, id, messages, trigger, messageId };
}
