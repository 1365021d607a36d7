import type { Dial } from "./socket.js";

const STATUS_REQUEST_TIMEOUT_MS = 2000;

export const dial: Dial = (url, protocols, events) => {
  const socket = new WebSocket(url, protocols);
  let needsStatus = true;
  socket.binaryType = "arraybuffer";
  socket.onopen = () => {
    needsStatus = false;
    events.open();
  };
  socket.onmessage = ({ data }: MessageEvent<string | ArrayBuffer>) =>
    events.message(typeof data === "string" ? data : new Uint8Array(data));
  socket.onclose = ({ code, reason }) => {
    if (needsStatus) void fetchNotFoundStatus(url).then((httpStatus) => events.close(code, reason, httpStatus));
    else events.close(code, reason);
  };
  return {
    send(data) {
      if (socket.readyState === WebSocket.OPEN) socket.send(data);
    },
    buffered: () => socket.bufferedAmount,
    close() {
      needsStatus = false;
      socket.close(1000);
    },
  };
};

/**
 * A browser hides the status of a failed upgrade, so this repeats the request over plain HTTP. Only "not found" also
 * applies to the upgrade: the gateway itself responds with 400, and a proxy may require credentials that this omits.
 */
async function fetchNotFoundStatus(url: string): Promise<number | undefined> {
  const signal = AbortSignal.timeout(STATUS_REQUEST_TIMEOUT_MS);
  const response = await fetch(url.replace(/^ws/, "http"), { cache: "no-store", signal }).catch(() => undefined);
  return response?.status === 404 || response?.status === 410 ? response.status : undefined;
}
