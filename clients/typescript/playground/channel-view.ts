import type { Channel, LinkStatus } from "haip-gateway-client";
import { type ChannelPauses, USER_OWNER } from "./channel-pauses.js";
import { createElement } from "./dom.js";
import type { TraceEntry } from "./trace.js";

const MAX_CHIPS = 40;

/** Displays one channel's latest frames and its credit. */
export class ChannelView {
  readonly root: HTMLElement;
  readonly #chips = createElement("div", "chips");
  readonly #credit = createElement("span", "credit");

  /** `pauses` is given for channels that the gateway sends on. Those display the gateway's credit. */
  constructor(
    readonly channel: Channel,
    private readonly pauses?: ChannelPauses,
  ) {
    const name = createElement("div", "name", createElement("h3", "", channel), this.#credit);
    this.root = createElement("div", "channel", name, this.#chips);
    this.root.dataset.channel = channel;
    if (pauses) this.root.append(this.#createPauseButton(pauses));
  }

  add({ frame, label }: TraceEntry): void {
    const chip = createElement("span", `chip ${label}`, String(frame.seq));
    chip.title = frame.type;
    this.#chips.prepend(chip);
    this.#chips.children[MAX_CHIPS]?.remove();
  }

  showCredit(status: LinkStatus): void {
    const credit = this.pauses ? status.receiveCredit(this.channel) : status.sendCredit(this.channel);
    this.#credit.textContent = credit ? `credit ${credit.messages}` : "offline";
    if (this.pauses?.isPaused(this.channel)) this.#credit.textContent = "paused";
    this.#credit.title = credit ? `${credit.messages} frames and ${credit.bytes} bytes may still be sent` : "";
  }

  #createPauseButton(pauses: ChannelPauses): HTMLButtonElement {
    const button = createElement("button", "small");
    const isPaused = () => pauses.getPausedByUser().includes(this.channel);
    const drawButton = () => {
      button.textContent = isPaused() ? "Resume" : "Pause";
      button.ariaLabel = `${button.textContent} ${this.channel}`;
      button.classList.toggle("active", isPaused());
    };
    button.onclick = () => pauses.set(this.channel, USER_OWNER, !isPaused());
    pauses.addEventListener("change", drawButton);
    drawButton();
    return button;
  }
}
