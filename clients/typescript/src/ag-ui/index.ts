export { HaipAgent, type HaipAgentConfig } from "./agent.js";
