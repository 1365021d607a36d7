import { fetchJson } from "./api.js";
import { getElement } from "./dom.js";
import { navigateTo } from "./settings.js";

const DEMO_AGENT = "demo";
/** The gateway's default agent when none is configured. It answers too fast to interrupt. */
const UNCONFIGURED_DEFAULT_AGENT = "echo";

export interface AgentList {
  /** The built-in agents. */
  agents: { name: string }[];
  /** Absent if the token may not use it. */
  defaultAgent?: string;
}

export function fetchAgentList(token: string): Promise<AgentList> {
  return fetchJson("agents", token);
}

export function getInitialAgent(list: AgentList | undefined): string {
  const names = listAgentNames(list);
  const [first = DEMO_AGENT] = names;
  return first === UNCONFIGURED_DEFAULT_AGENT && names.includes(DEMO_AGENT) ? DEMO_AGENT : first;
}

/** The default agent is first. */
function listAgentNames(list: AgentList | undefined): string[] {
  const names = list?.agents.map(({ name }) => name) ?? [];
  return list?.defaultAgent ? [list.defaultAgent, ...names] : names;
}

/** A conversation's agent is fixed, so choosing an agent opens that agent's default conversation. */
export function showAgentPicker(list: AgentList | undefined, currentAgent: string): void {
  const picker = getElement("agent", HTMLSelectElement);
  const names = [...new Set([currentAgent, ...listAgentNames(list)])].sort();
  picker.replaceChildren(...names.map((name) => new Option(name, name)), new Option("Your worker…", ""));
  picker.value = currentAgent;
  picker.onchange = () => {
    const agent = picker.value || prompt("The agent name that your worker serves")?.trim();
    picker.value = currentAgent;
    if (agent) navigateTo({ agent, conversation: undefined });
  };
}
