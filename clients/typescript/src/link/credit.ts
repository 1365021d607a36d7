import type { Channel } from "../wire/frame.js";

export interface Credit {
  messages: number;
  bytes: number;
}

/** The peer's initial credit on each channel. It bounds the frames in flight. */
export const RECEIVE_WINDOW: Credit = { messages: 1000, bytes: 4 << 20 };

/** Credit by channel, in one direction, on one socket. */
export class CreditWindows {
  #channels = new Map<Channel, Credit>();

  constructor(private readonly initial: Credit) {}

  getCredit(channel: Channel): Credit {
    let credit = this.#channels.get(channel);
    if (!credit) this.#channels.set(channel, (credit = { ...this.initial }));
    return credit;
  }

  hasCredit(channel: Channel): boolean {
    const { messages, bytes } = this.getCredit(channel);
    return messages > 0 && bytes > 0;
  }

  add(channel: Channel, messages: number, bytes: number): void {
    const credit = this.getCredit(channel);
    credit.messages += messages;
    credit.bytes += bytes;
  }

  /** Restores the channel's initial credit once 25% of it is consumed, and returns the increment. */
  refill(channel: Channel): Credit | undefined {
    const credit = this.getCredit(channel);
    const messages = this.initial.messages - credit.messages;
    const bytes = this.initial.bytes - credit.bytes;
    if (messages < this.initial.messages / 4 && bytes < this.initial.bytes / 4) return undefined;
    Object.assign(credit, this.initial);
    return { messages, bytes };
  }
}
