import type { HaipError } from "haip-gateway-client";
import { getElement } from "./dom.js";
import { type Settings, buildLink, readSettings } from "./settings.js";

const TOKEN_ERROR_CODES = ["UNAUTHORIZED", "TOKEN_EXPIRED"];

/** Replaces the chat with the sign-in form. `unsentText` is shown, because another subject's token will not restore it. */
export function showSignIn(reason?: HaipError, unsentText = ""): void {
  const form = getElement("sign-in", HTMLFormElement);
  const input = getElement("token", HTMLInputElement);
  const refusal = getElement("refusal", HTMLElement);
  getElement("app", HTMLElement).hidden = getElement("links", HTMLElement).hidden = true;
  form.hidden = false;
  refusal.hidden = !reason;
  refusal.textContent = reason ? `${reason.code}: ${reason.message}` : "";
  getElement("unsent", HTMLElement).hidden = !unsentText;
  getElement("unsent-text", HTMLTextAreaElement).value = unsentText;
  const reconnectButton = getElement("reconnect", HTMLButtonElement);
  reconnectButton.hidden = !reason || TOKEN_ERROR_CODES.includes(reason.code);
  reconnectButton.onclick = () => location.reload();
  form.onsubmit = (event) => {
    event.preventDefault();
    history.replaceState(null, "", buildLink(parseCredentials(input.value)));
    location.reload();
  };
}

/** Accepts a token, or text that contains a playground link. */
function parseCredentials(text: string): Settings {
  const settings = readSettings(/#(\S+)/.exec(text)?.[1] ?? "");
  if (!settings.token) return { token: text.trim() };
  return settings.agent ? { conversation: undefined, ...settings } : settings;
}
