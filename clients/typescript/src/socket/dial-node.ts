import type { IncomingMessage } from "node:http";
import WebSocket from "ws";
import type { Bytes } from "../wire/frame.js";
import { LARGE_MESSAGE_LENGTH } from "../wire/writer.js";
import type { Dial } from "./socket.js";

/** A dead peer never responds to a close frame, and the socket would keep the process alive for 30 s. */
const CLOSE_TIMEOUT_MS = 1000;

export const dial: Dial = (url, protocols, events) => {
  const socket = new WebSocket(url, protocols, { perMessageDeflate: false });
  let errorMessage = "";
  let response: IncomingMessage | undefined;
  let httpStatus: number | undefined;
  socket.on("upgrade", (upgradeResponse) => (response = upgradeResponse));
  socket.on("unexpected-response", (_, { statusCode }) => {
    httpStatus = statusCode;
    errorMessage = `HTTP status ${String(statusCode)}`;
    socket.terminate();
  });
  socket.on("open", () => {
    // Not on `upgrade`: a listener added before that of `ws` would consume the first bytes.
    response?.socket.on("data", () => events.progress?.());
    events.open();
  });
  // Audio is copied, because it arrives as a view that would pin the whole read buffer.
  socket.on("message", (data: Buffer, isBinary) => events.message(isBinary ? new Uint8Array(data) : data.toString()));
  socket.on("pong", () => events.pong());
  socket.on("error", (error) => (errorMessage ||= error.message));
  socket.on("close", (code, reason) => events.close(code, reason.toString() || errorMessage, httpStatus));
  return {
    send: (data) => (data.length > LARGE_MESSAGE_LENGTH ? sendFragmented(socket, data) : socket.send(data)),
    buffered: () => socket.bufferedAmount,
    ping: () => socket.ping(),
    close() {
      socket.close(1000);
      setTimeout(() => socket.terminate(), CLOSE_TIMEOUT_MS).unref();
    },
  };
};

/** Kernel buffers hide an upload's progress. The pongs for the pings between the fragments report it. */
function sendFragmented(socket: WebSocket, data: string | Bytes): void {
  const binary = typeof data !== "string";
  const bytes = binary ? data : Buffer.from(data);
  for (let offset = 0; offset < bytes.length; offset += LARGE_MESSAGE_LENGTH) {
    const end = offset + LARGE_MESSAGE_LENGTH;
    if (offset > 0) socket.ping();
    socket.send(bytes.subarray(offset, end), { binary, fin: end >= bytes.length });
  }
}
