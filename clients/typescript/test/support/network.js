import { dial } from "haip-gateway-client";

/** Injects network faults for one peer. Pass `dial` to that peer. */
export class Network {
  /** Every forwarded envelope, as `{ outgoing, envelope }`. */
  frames = [];
  /** Returns true for a text message that must be dropped. */
  shouldDrop = () => false;
  #isOffline = false;
  #current;

  dial = (url, protocols, events) => {
    if (this.#isOffline) {
      setImmediate(() => events.close(1006, ""));
      return { send() {}, buffered: () => 0, close() {} };
    }
    const connection = { isStalled: false, events };
    const shouldForward = (data, outgoing) => {
      if (connection.isStalled) return false;
      if (typeof data !== "string") return true;
      const frame = { outgoing, envelope: JSON.parse(data) };
      return !this.shouldDrop(frame) && this.frames.push(frame);
    };
    const message = (data) => shouldForward(data, false) && events.message(data);
    const socket = dial(url, protocols, {
      ...events,
      message,
      progress: () => connection.isStalled || events.progress(),
    });
    this.#current = connection;
    return { ...socket, send: (data) => shouldForward(data, true) && socket.send(data) };
  };

  /** Keeps the socket open and drops all traffic. */
  stall() {
    this.#current.isStalled = true;
  }

  goOffline() {
    this.#isOffline = true;
    this.#current.events.close(1006, "");
  }

  goOnline() {
    this.#isOffline = false;
  }
}
