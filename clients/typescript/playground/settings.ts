// Settings are stored in the URL fragment, which a browser never sends to a server. Each change reloads the page.
import { parseClaims } from "../dist/socket/token.js";

const SETTING_NAMES = ["token", "agent", "conversation"] as const;

export type Settings = Partial<Record<(typeof SETTING_NAMES)[number], string | undefined>>;

export function readSettings(fragment = location.hash.slice(1)): Settings {
  const parameters = new URLSearchParams(fragment);
  const settings: Settings = {};
  for (const name of SETTING_NAMES) {
    const value = parameters.get(name);
    if (value) settings[name] = value;
  }
  return settings;
}

/** The link to the current settings with `changes` applied. An undefined value removes its setting. */
export function buildLink(changes: Settings): string {
  const parameters = new URLSearchParams();
  const settings = { ...readSettings(), ...changes };
  for (const name of SETTING_NAMES) if (settings[name]) parameters.set(name, settings[name]);
  return `#${parameters.toString()}`;
}

/** Adds a history entry, so that Back returns to the current conversation. */
export function navigateTo(changes: Settings): void {
  location.hash = buildLink(changes);
}

/** The unverified claims that the page uses. `confinedTo` is the only conversation that the token can access. */
export function readClaims(token: string): { subject: string; confinedTo: string | undefined } {
  const { sub, conversation } = parseClaims(token);
  return { subject: String(sub), confinedTo: typeof conversation === "string" ? conversation : undefined };
}
