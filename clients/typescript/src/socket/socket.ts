import type { Bytes } from "../wire/frame.js";

/** Opens a WebSocket. It calls `events` only after it has returned. */
export type Dial = (url: string, protocols: string[], events: SocketEvents) => Socket;

export interface SocketEvents {
  open(): void;
  message(data: string | Bytes): void;
  /** Bytes have arrived, possibly an incomplete message. Called only where the platform reports that. */
  progress?(): void;
  pong(): void;
  /** `httpStatus` is the response to an upgrade request that failed, if it is known. */
  close(code: number, reason: string, httpStatus?: number): void;
}

export interface Socket {
  send(data: string | Bytes): void;
  /** The number of bytes that have not been written to the network yet. */
  buffered(): number;
  /** Closes with a short timeout for the peer's close frame. */
  close(): void;
  /** Sends a WebSocket ping, if the platform supports that. */
  ping?(): void;
}
