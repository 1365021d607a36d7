/** The gateway's codes, followed by this library's. An agent's `RUN_ERROR` may have any other code. */
export type ErrorCode =
  | "AGENT_LOST"
  | "BASE_UNAVAILABLE"
  | "BINARY_FRAME_ERROR"
  | "CLIENT_LOST"
  | "DUPLICATE_MESSAGE"
  | "FLOW_CONTROL_VIOLATION"
  | "LIMIT_EXCEEDED"
  | "PROTOCOL_VIOLATION"
  | "REPLAY_TOO_OLD"
  | "RESUME_FAILED"
  | "RUN_LIMIT_EXCEEDED"
  | "RUN_NOT_FOUND"
  | "SEQ_VIOLATION"
  | "SESSION_ENDED"
  | "UNAUTHORIZED"
  | "UNSUPPORTED_TYPE"
  | "VERSION_INCOMPATIBLE"
  | "AGENT_FAILED"
  | "CLOSED"
  | "DISCONNECTED"
  | "HISTORY_LOST"
  | "QUEUE_FULL"
  | "SESSION_LOST"
  | "SUBJECT_CHANGED"
  | "TAKEN_OVER"
  | "TOKEN_EXPIRED"
  | "TOKEN_NOT_YET_VALID"
  | "TOKEN_UNAVAILABLE"
  | "TOO_LARGE"
  | "UNPLAYABLE"
  | "UPGRADE_REFUSED"
  | (string & {});

export class HaipError extends Error {
  override name = "HaipError";

  constructor(
    readonly code: ErrorCode,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

export function createTooLargeError(): HaipError {
  return new HaipError("TOO_LARGE", "a frame exceeds the gateway's --max-text-size or --max-binary-size");
}
