import { HaipError } from "../errors.js";
import { fromBase64 } from "../wire/bytes.js";
import { type Payload, asNumber, asObject, asString } from "../wire/frame.js";

/**
 * A JWT, or a function that returns a current one. The function is called for every socket, and before expiry.
 * All of its tokens must have the same `sub`.
 */
export type TokenSource = string | (() => string | Promise<string>);

const RENEW_MARGIN_MS = 30_000;
const MAX_TIMER_MS = 2 ** 31 - 1;

/** Fetches tokens, and rejects any whose `sub` differs from the first token's. */
export class TokenProvider {
  #subject: string | undefined;

  constructor(private readonly source: TokenSource) {}

  get subject(): string | undefined {
    return this.#subject;
  }

  get canRenew(): boolean {
    return typeof this.source === "function";
  }

  /** Rejects with `TOKEN_UNAVAILABLE`, `UNAUTHORIZED` or `SUBJECT_CHANGED`. */
  async fetchToken(): Promise<string> {
    const token = await this.#readSource();
    if (!/^[\w.-]+$/.test(token)) throw new HaipError("UNAUTHORIZED", "the token is missing, or is not a JWT");
    const subject = asString(parseClaims(token).sub);
    this.#subject ??= subject;
    if (subject === undefined || subject === this.#subject) return token;
    // The message omits both values, because the application may show it to the second user.
    throw new HaipError("SUBJECT_CHANGED", "the token function returned a token with a different `sub` claim");
  }

  async #readSource(): Promise<string> {
    // An unset environment variable is `undefined`, which a retry cannot fix.
    if (typeof this.source !== "function") return asString(this.source)?.trim() ?? "";
    try {
      return (await this.source()).trim();
    } catch (cause) {
      // The source may be another provider.
      if (cause instanceof HaipError) throw cause;
      throw new HaipError("TOKEN_UNAVAILABLE", "the token function failed", { cause });
    }
  }
}

/** Whether a `fetchToken` error must stop the connection. */
export function isFatalTokenError({ code }: HaipError): boolean {
  return code === "UNAUTHORIZED" || code === "SUBJECT_CHANGED";
}

/** The delay before `token` is renewed. Undefined if it has no `exp` claim after `now`. */
export function getRenewalDelay(token: string, now: number): number | undefined {
  const remainingMs = (asNumber(parseClaims(token).exp) ?? 0) * 1000 - now;
  if (remainingMs <= 0) return undefined;
  return Math.min(Math.max(remainingMs - RENEW_MARGIN_MS, remainingMs * 0.75), MAX_TIMER_MS);
}

/** The `nbf` claim in epoch seconds, or 0 if there is none. */
export function getNotBefore(token: string): number {
  return asNumber(parseClaims(token).nbf) ?? 0;
}

/** Does not verify the signature. A malformed token has no claims, and the gateway rejects it. */
export function parseClaims(token: string): Payload {
  try {
    const base64 = token.split(".")[1]?.replaceAll("-", "+").replaceAll("_", "/") ?? "";
    return asObject(JSON.parse(new TextDecoder().decode(fromBase64(base64)))) ?? {};
  } catch {
    return {};
  }
}
