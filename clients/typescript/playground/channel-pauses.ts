import type { Channel, Client } from "haip-gateway-client";

/** The owner of the pauses that the user sets with the Pause buttons. */
export const USER_OWNER = "user";

/** The user and the voice controls both pause channels. A channel resumes when no owner has it paused. */
export class ChannelPauses extends EventTarget {
  readonly #owners = new Map<Channel, Set<string>>();

  constructor(private readonly client: Client) {
    super();
  }

  /** Dispatches `change`. */
  set(channel: Channel, owner: string, paused: boolean): void {
    const owners = this.#owners.get(channel) ?? new Set();
    this.#owners.set(channel, owners);
    if (paused) owners.add(owner);
    else owners.delete(owner);
    if (owners.size) this.client.pause(channel);
    else this.client.resume(channel);
    this.dispatchEvent(new Event("change"));
  }

  isPaused(channel: Channel): boolean {
    return !!this.#owners.get(channel)?.size;
  }

  getPausedByUser(): Channel[] {
    return [...this.#owners].filter(([, owners]) => owners.has(USER_OWNER)).map(([channel]) => channel);
  }
}
