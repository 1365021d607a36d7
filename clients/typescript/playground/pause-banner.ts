import { type ChannelPauses, USER_OWNER } from "./channel-pauses.js";
import { getElement } from "./dom.js";

/** Shows the user's pauses in the chat, because at phone width the inspector is off screen. */
export function setUpPauseBanner(pauses: ChannelPauses): void {
  pauses.addEventListener("change", () => {
    const channels = pauses.getPausedByUser();
    getElement("pause-banner", HTMLElement).hidden = channels.length === 0;
    getElement("paused-channels", HTMLElement).textContent = channels.join(" and ");
  });
  getElement("resume", HTMLButtonElement).onclick = () => {
    for (const channel of pauses.getPausedByUser()) pauses.set(channel, USER_OWNER, false);
  };
}
