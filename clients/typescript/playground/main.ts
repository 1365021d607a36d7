import { type Client, type HaipError, type State, connect, newId } from "haip-gateway-client";
import { type AgentList, fetchAgentList, getInitialAgent, showAgentPicker } from "./agent-picker.js";
import { AudioOutput } from "./audio-output.js";
import { ChannelPauses } from "./channel-pauses.js";
import { Composer } from "./composer.js";
import { setUpConversationList } from "./conversation-list.js";
import { getElement } from "./dom.js";
import { Inspector } from "./inspector.js";
import { setUpPauseBanner } from "./pause-banner.js";
import { type Settings, buildLink, navigateTo, readClaims, readSettings } from "./settings.js";
import { showSignIn } from "./sign-in.js";
import { SocketInterceptor } from "./socket-interceptor.js";
import { setUpStopButton } from "./stop-button.js";
import { Transcript } from "./transcript.js";
import { UnsentStore } from "./unsent-store.js";
import { VoiceControls } from "./voice-controls.js";

const STATUS_LABELS = { connecting: "Connecting", online: "Online", reconnecting: "Reconnecting", closed: "Closed" };

async function startApp(token: string, settings: Settings): Promise<void> {
  showStatus({ status: "connecting" });
  let agentListError: Error | undefined;
  const agentList = await fetchAgentList(token).catch((error: unknown) => void (agentListError = error as Error));
  const { subject, confinedTo } = readClaims(token);
  const agent = settings.agent ?? getInitialAgent(agentList);
  // A conversation's agent is fixed, so each agent has a separate default conversation.
  const conversation = confinedTo ?? settings.conversation ?? `playground-${agent}`;
  // A conversation that is named without an agent may exist with any agent.
  const requiredAgent = (confinedTo ?? settings.conversation) ? settings.agent : agent;

  const interceptor = new SocketInterceptor((frame, direction) => inspector.observe(frame, direction));
  const client = connect({
    url: new URL(".", location.href),
    token,
    agent: requiredAgent,
    conversation,
    dial: interceptor.dial,
  });
  const pauses = new ChannelPauses(client);
  const inspector: Inspector = new Inspector(client, interceptor, pauses);
  const unsent = new UnsentStore(subject, conversation);
  const transcript = setUpChat(client, pauses, unsent, agentList);
  const getAgent = () => client.capabilities?.agent?.name ?? agent;

  client.on("state", (state) => {
    showStatus(state);
    if (state.status === "closed") showSignIn(state.reason, unsent.text);
  });
  client.on("joined", ({ rejoined }) => {
    showAgentPicker(agentList, getAgent());
    if (rejoined) transcript.showNotice("The session expired, and the page recovered from history");
    else if (agentListError) transcript.showNotice(`Cannot list agents: ${agentListError.message}`, true);
  });
  showAgentPicker(agentList, agent);
  setUpConversationList(token, conversation);
  const newChatButton = getElement("new-chat", HTMLButtonElement);
  newChatButton.onclick = () => navigateTo({ agent: getAgent(), conversation: newId() });
  newChatButton.hidden = getElement("open-chats", HTMLElement).hidden = confinedTo !== undefined;
  getElement("agent", HTMLSelectElement).disabled = confinedTo !== undefined;
  getElement("second-tab", HTMLAnchorElement).href = buildLink({ agent, conversation });
  getElement("app", HTMLElement).hidden = getElement("links", HTMLElement).hidden = false;
}

function setUpChat(client: Client, pauses: ChannelPauses, unsent: UnsentStore, agentList?: AgentList): Transcript {
  let hasLiveOutput = false;
  const transcript = new Transcript(() => {
    const { name = "the agent", connected = false } = client.capabilities?.agent ?? {};
    const isAvailable = connected || hasLiveOutput || agentList?.agents.some((builtIn) => builtIn.name === name);
    const agentText = `Waiting for ${name}…${isAvailable ? "" : " Is its worker running?"}`;
    const waitingText = client.state.status === "online" ? agentText : "Waiting for the connection…";
    return { waitingText, isAgentPaused: pauses.isPaused("AGENT") };
  });
  const showError = (error: HaipError) => transcript.showError(error);
  const output = new AudioOutput(client, showError);
  new Composer(client, transcript, unsent);
  new VoiceControls(client, output, transcript, pauses);
  setUpStopButton(client, output, transcript);
  setUpPauseBanner(pauses);

  pauses.addEventListener("change", transcript.redraw);
  client.on("state", transcript.redraw);
  client.on("answer", (answer) => transcript.addRun(answer));
  client.on("event", (event) => {
    hasLiveOutput ||= !event.history && ["AGENT", "AUDIO_OUT"].includes(event.frame.channel);
    transcript.show(event);
  });
  client.on("error", showError);
  return transcript;
}

function showStatus({ status, reason }: Pick<State, "status"> & { reason?: HaipError | undefined }): void {
  const label = getElement("status", HTMLElement);
  label.textContent = STATUS_LABELS[status];
  label.dataset.status = status;
  label.title = reason?.message ?? "";
}

addEventListener("hashchange", () => location.reload());

const settings = readSettings();
if (settings.token) void startApp(settings.token, settings);
else showSignIn();
