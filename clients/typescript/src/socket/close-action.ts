import { HaipError, createTooLargeError } from "../errors.js";

/** Close reasons after which a new socket can succeed. */
const RECOVERABLE_CODES = ["SEQ_VIOLATION", "FLOW_CONTROL_VIOLATION", "PROTOCOL_VIOLATION", "RESUME_FAILED"];
const TRANSIENT_CLIENT_STATUSES = [408, 425, 429];

/**
 * `reset-backoff`: reconnect, from the initial backoff if the socket was online.
 * `keep-backoff`: reconnect, but the gateway rejected this socket, so the backoff keeps growing.
 */
export type RetryPolicy = "never" | "reset-backoff" | "keep-backoff";

export interface CloseAction {
  error: HaipError;
  retry: RetryPolicy;
}

/** Maps a WebSocket close to an error and a retry policy. */
export function classifyClose(code: number, reason: string, canRenewToken: boolean): CloseAction {
  const createAction = (retry: RetryPolicy, errorCode: string, message: string) => ({
    retry,
    error: new HaipError(errorCode, message),
  });
  switch (code) {
    case 1008: {
      const message = `the gateway refused the connection: ${reason}`;
      if (/\bnbf\b|not valid yet|not yet valid/.test(reason)) {
        return createAction("keep-backoff", "TOKEN_NOT_YET_VALID", message);
      }
      const errorCode = /^[A-Z]+_[A-Z_]+/.exec(reason)?.[0] ?? "UNAUTHORIZED";
      return createAction(RECOVERABLE_CODES.includes(errorCode) ? "keep-backoff" : "never", errorCode, message);
    }
    case 1009:
      return { retry: "reset-backoff", error: createTooLargeError() };
    case 4001:
      return createAction("never", "TAKEN_OVER", "the session was resumed on another socket");
    case 4002:
      return createAction(canRenewToken ? "reset-backoff" : "never", "TOKEN_EXPIRED", "the token has expired");
    default: {
      const retry = code === 1013 ? "keep-backoff" : "reset-backoff";
      return createAction(retry, "DISCONNECTED", `the socket closed: ${code} ${reason}`.trim());
    }
  }
}

/** The error for an HTTP response to the upgrade request, if repeating the request would get the same response. */
export function classifyHttpStatus(status: number, url: string): HaipError | undefined {
  if (status < 400 || status >= 500 || TRANSIENT_CLIENT_STATUSES.includes(status)) return undefined;
  const { host, pathname } = new URL(url);
  const code = status === 401 || status === 403 ? "UNAUTHORIZED" : "UPGRADE_REFUSED";
  return new HaipError(code, `the WebSocket upgrade at ${host}${pathname} failed with HTTP status ${status}`);
}
