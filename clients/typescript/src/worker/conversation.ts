import { Emitter } from "../emitter.js";
import type { HaipError } from "../errors.js";
import { type ConversationEvent, EventReader } from "../session/events.js";
import { Outbox, type QueueOptions } from "../session/outbox.js";
import { Sender } from "../session/sender.js";
import { TimedLink } from "../session/timed-link.js";
import { type Channel, type Extension, type Frame, type Message, getCapabilities } from "../wire/frame.js";
import type { UnsequencedFrame, EncodedFrame } from "../wire/writer.js";

export interface ConversationEvents {
  /** Events from the clients, exactly once and in order. */
  event: ConversationEvent;
  /** The gateway has released the conversation, or the worker has stopped. */
  end: HaipError;
}

export interface ConversationHost {
  transmit(encodedFrame: EncodedFrame): void;
  reportError(error: HaipError): void;
  onEnd(): void;
}

/** An agent's end of one conversation. */
export class Conversation extends Sender {
  readonly id: string;
  /** The name that the client chose. It is unique only within `subject`. */
  readonly name: string;
  readonly subject: string;
  /** The messages that were complete when the conversation was assigned to this worker. */
  readonly earlier: readonly Message[];
  /** @internal */
  readonly session: TimedLink;
  /** @internal */
  onEnqueue: ((frames: readonly UnsequencedFrame[]) => void) | undefined;
  protected readonly outbox: Outbox;
  readonly #emitter = new Emitter<ConversationEvents>();

  /** @internal */
  constructor(
    hello: Frame,
    options: QueueOptions,
    extensions: readonly Extension[],
    private readonly host: ConversationHost,
  ) {
    super("AGENT", "AUDIO_OUT");
    const { conversation } = getCapabilities(hello);
    this.id = conversation?.id ?? hello.session;
    this.name = conversation?.name ?? "";
    this.subject = conversation?.subject ?? "";
    const earlier: (Omit<Message, "sender"> & Partial<Message>)[] = conversation?.messages ?? [];
    // Messages that were stored before the gateway recorded senders have only their role.
    this.earlier = earlier.map((message) => ({
      ...message,
      sender: message.sender ?? { role: message.role === "user" ? "user" : "agent" },
    }));
    const reader = new EventReader((event) => this.#emitter.emit("event", event), extensions.includes("chat"));
    const reportError = (error: HaipError) => host.reportError(error);
    this.session = new TimedLink(
      hello.session,
      {
        transmit: (encodedFrame) => host.transmit(encodedFrame),
        onHandshake: () => undefined,
        deliver: (frame) => {
          if (frame.type !== "HAI") reader.read(frame, false);
        },
        reportError,
        onFailure: (error) => this.end(error),
      },
      extensions,
    );
    this.outbox = new Outbox(options, { onEnqueue: (frames) => this.onEnqueue?.(frames), reportError });
    this.outbox.attach((frame) => this.session.withLink((link, now) => link.send(frame, now)));
  }

  /** Returns a function that removes the listener. */
  on<Name extends keyof ConversationEvents>(
    name: Name,
    listener: (value: ConversationEvents[Name]) => void,
  ): () => void {
    return this.#emitter.on(name, listener);
  }

  /** Pauses one of the clients' channels at the gateway until `resume`. */
  pause(channel: Channel): void {
    this.session.withLink((link, now) => link.setPaused(channel, true, now));
  }

  resume(channel: Channel): void {
    this.session.withLink((link, now) => link.setPaused(channel, false, now));
  }

  /** @internal */
  end(reason: HaipError): void {
    this.session.disconnect();
    this.host.onEnd();
    this.outbox.close(reason);
    this.#emitter.emit("end", reason);
  }
}
