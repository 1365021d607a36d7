import { Link, type LinkHost } from "../link/link.js";
import type { Extension } from "../wire/frame.js";

/** Drives a `Link` with the monotonic clock and one timer. */
export class TimedLink {
  readonly link: Link;
  #timer: ReturnType<typeof setTimeout> | undefined;
  #timerDeadline = Infinity;

  constructor(session: string, host: Omit<LinkHost, "getTimestamp">, extensions: readonly Extension[]) {
    this.link = new Link(session, { ...host, getTimestamp: Date.now }, extensions);
  }

  withLink(action: (link: Link, now: number) => void): void {
    const now = performance.now();
    action(this.link, now);
    // An early timer is harmless, so the timer is reset only for an earlier deadline.
    const { deadline } = this.link;
    if (deadline >= this.#timerDeadline) return;
    this.#clearTimer();
    this.#timerDeadline = deadline;
    this.#timer = setTimeout(() => this.#handleTimer(), Math.ceil(deadline - now));
  }

  disconnect(): void {
    this.link.disconnect();
    this.#clearTimer();
  }

  #handleTimer(): void {
    this.#clearTimer();
    this.withLink((link, now) => link.handleTimeout(now));
  }

  #clearTimer(): void {
    clearTimeout(this.#timer);
    this.#timerDeadline = Infinity;
  }
}
