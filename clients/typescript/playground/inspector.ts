import type { Client, Frame } from "haip-gateway-client";
import { getElement, createElement, throttleToAnimationFrame } from "./dom.js";
import { ChannelView } from "./channel-view.js";
import type { ChannelPauses } from "./channel-pauses.js";
import { LossLog } from "./loss-log.js";
import { type TraceEntry, Trace } from "./trace.js";
import type { FrameDirection, SocketInterceptor } from "./socket-interceptor.js";

const MAX_ROWS = 200;
const REPLAY_FRAMES = 10;

/** The session's counters, a view for each channel, the frame list, and the fault injection buttons. */
export class Inspector {
  readonly #trace = new Trace();
  readonly #lossLog = new LossLog();
  readonly #showsFlowUpdates = getElement("show-flow-updates", HTMLInputElement);
  readonly #channelViews: ChannelView[];
  readonly #rows = getElement("frames", HTMLElement);
  readonly #disconnectButton = getElement("disconnect", HTMLButtonElement);
  readonly #dropButton = getElement("drop", HTMLButtonElement);
  readonly #redraw = throttleToAnimationFrame(() => this.#draw());
  #pendingEntries: TraceEntry[] = [];

  constructor(
    private readonly client: Client,
    private readonly interceptor: SocketInterceptor,
    pauses: ChannelPauses,
  ) {
    this.#channelViews = [
      new ChannelView("USER"),
      new ChannelView("AGENT", pauses),
      new ChannelView("AUDIO_IN"),
      new ChannelView("AUDIO_OUT", pauses),
      new ChannelView("SYSTEM"),
    ];
    getElement("channels", HTMLElement).append(...this.#channelViews.map(({ root }) => root));
    client.on("state", this.#redraw);
    pauses.addEventListener("change", this.#redraw);
    this.#disconnectButton.onclick = () => {
      if (client.state.status === "online") void interceptor.simulateOutage().then(() => client.wake());
    };
    this.#dropButton.onclick = () => {
      interceptor.dropsNextFrame = !interceptor.dropsNextFrame;
      this.#redraw();
    };
    getElement("replay", HTMLButtonElement).onclick = () => {
      const { received } = client.inspect();
      client.requestReplay(Math.max(1, received - REPLAY_FRAMES + 1), received);
    };
  }

  observe(frame: Frame, direction: FrameDirection): void {
    const entry = this.#trace.record(frame, direction, this.client.inspect().received);
    this.#lossLog.record(entry);
    const isRoutineFlowUpdate = frame.type === "FLOW_UPDATE" && (entry.label === "in" || entry.label === "out");
    if (!isRoutineFlowUpdate || this.#showsFlowUpdates.checked) this.#pendingEntries.push(entry);
    // A hidden tab does not paint.
    if (this.#pendingEntries.length > MAX_ROWS) this.#pendingEntries.shift();
    this.#redraw();
  }

  #draw(): void {
    for (const entry of this.#pendingEntries.splice(0)) {
      this.#channelViews.find(({ channel }) => channel === entry.frame.channel)?.add(entry);
      this.#rows.prepend(createRow(entry));
      this.#rows.children[MAX_ROWS]?.remove();
    }
    const status = this.client.inspect();
    const { sent, acked, received } = status;
    const { gaps, replayed, resumes } = this.#trace;
    for (const [id, count] of Object.entries({ sent, acked, received, gaps, replayed, resumes })) {
      getElement(id, HTMLElement).textContent = String(count);
    }
    for (const view of this.#channelViews) view.showCredit(status);
    // Not `disabled`, which would remove the keyboard focus.
    this.#disconnectButton.ariaDisabled = String(this.client.state.status !== "online");
    this.#dropButton.ariaPressed = String(this.interceptor.dropsNextFrame);
  }
}

function createRow({ frame, outgoing, label }: TraceEntry): HTMLElement {
  const tag = label === "in" || label === "out" ? [] : [createElement("span", `chip ${label}`, label)];
  return createElement(
    "tr",
    outgoing ? "out" : "in",
    createElement("td", "", `${outgoing ? "↑" : "↓"} ${frame.seq}`),
    createElement("td", "", String(frame.ack)),
    createElement("td", "", frame.type),
    createElement("td", "", ...tag, summarizeFrame(frame).slice(0, 200)),
  );
}

function summarizeFrame({ type, payload, audio }: Frame): string {
  if (audio) return `${audio.length} bytes`;
  if (typeof payload.text === "string") return JSON.stringify(payload.text);
  const visibleEntries = Object.entries(payload).filter(([key]) =>
    type === "HAI" ? key === "last_rx_seq" : !key.endsWith("_id"),
  );
  return visibleEntries
    .map(([key, value]) => `${key} ${typeof value === "string" ? value : JSON.stringify(value)}`)
    .join(", ");
}
