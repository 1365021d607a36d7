import { type Dial, type Frame, FrameReader, type Socket, type SocketEvents, dial } from "haip-gateway-client";

const OUTAGE_MS = 2000;

export type FrameDirection = "out" | "in" | "lost";

/** Wraps the client's socket, to observe frames and to inject network faults. */
export class SocketInterceptor {
  /** While set, the next incoming frame is dropped. */
  dropsNextFrame = false;
  #isOffline = false;
  #disconnectCurrent: (() => void) | undefined;

  constructor(private readonly observe: (frame: Frame, direction: FrameDirection) => void) {}

  readonly dial: Dial = (url, protocols, events) => {
    if (!this.#isOffline) return this.#open(url, protocols, events);
    setTimeout(() => events.close(1006, ""));
    return { send: () => undefined, buffered: () => 0, close: () => undefined };
  };

  /** Simulates an outage that the gateway does not detect, so it keeps sending. Resolves when the outage ends. */
  async simulateOutage(): Promise<void> {
    this.#isOffline = true;
    this.#disconnectCurrent?.();
    await new Promise((resolve) => setTimeout(resolve, OUTAGE_MS));
    this.#isOffline = false;
  }

  #open(url: string, protocols: string[], events: SocketEvents): Socket {
    const incoming = new FrameReader();
    const outgoing = new FrameReader();
    const pendingMessages: Parameters<SocketEvents["message"]>[0][] = [];
    let isDisconnected = false;
    const socket = dial(url, protocols, {
      ...events,
      message: (data) => {
        // An envelope and its audio are forwarded or dropped together.
        pendingMessages.push(data);
        const frame = incoming.read(data);
        if (!frame) return;
        const messages = pendingMessages.splice(0);
        const lost = isDisconnected || (this.dropsNextFrame && frame.type !== "HAI");
        if (lost) this.dropsNextFrame = false;
        this.observe(frame, lost ? "lost" : "in");
        if (!lost) for (const message of messages) events.message(message);
      },
    });
    this.#disconnectCurrent = () => {
      isDisconnected = true;
      events.close(1006, "");
    };
    return {
      ...socket,
      send: (data) => {
        socket.send(data);
        const frame = outgoing.read(data);
        if (frame) this.observe(frame, "out");
      },
      close: () => setTimeout(() => socket.close(), isDisconnected ? OUTAGE_MS * 0.75 : 0),
    };
  }
}
