import type { Answer, ConversationEvent, HaipError, Role } from "haip-gateway-client";
import { getDurationMs } from "haip-gateway-client/voice";
import { getElement, createElement, throttleToAnimationFrame } from "./dom.js";
import { type RunContext, RunView } from "./run-view.js";
import { ToolCallView, type ToolEvent } from "./tool-call-view.js";
import type { PendingMessage } from "./unsent-store.js";

const AUTO_SCROLL_THRESHOLD_PX = 40;

interface MessageView {
  root: HTMLElement;
  text: HTMLElement;
  voiceMs: number;
  /** The page sent this message, and has its whole text. */
  isLocal: boolean;
}

/** Renders the conversation's messages, tool calls and notices. */
export class Transcript {
  readonly #log = getElement("messages", HTMLElement);
  readonly #messageViews = new Map<string, MessageView>();
  readonly #toolCallViews = new Map<string, ToolCallView>();
  readonly #runViews = new Map<string | undefined, RunView>();
  /** Errors that are shown on the message that caused them. */
  readonly #attributedErrors = new WeakSet<HaipError>();
  #isAutoScrolling = true;
  readonly redraw = throttleToAnimationFrame(() => {
    for (const run of this.#runViews.values()) run.draw(this.getRunContext());
    if (this.#isAutoScrolling) this.#log.scrollTop = this.#log.scrollHeight;
  });

  constructor(private readonly getRunContext: () => RunContext) {
    // A banner or a hint above the text box makes the log shorter.
    new ResizeObserver(this.redraw).observe(this.#log);
    let lastTop = 0;
    // Only scrolling up disables auto-scroll: appended text also increases the distance to the bottom.
    this.#log.onscroll = () => {
      const { scrollHeight, scrollTop, clientHeight } = this.#log;
      if (scrollHeight - scrollTop - clientHeight < AUTO_SCROLL_THRESHOLD_PX) this.#isAutoScrolling = true;
      else if (scrollTop < lastTop) this.#isAutoScrolling = false;
      lastTop = scrollTop;
    };
  }

  /** Must be called before any event of the run is shown. */
  addRun({ runId, ending }: Answer): void {
    const run = new RunView();
    this.#runViews.set(runId, run);
    this.#log.append(run.statusLine);
    ending.catch(() => {
      this.#runViews.delete(runId);
      run.statusLine.remove();
    });
    this.redraw();
  }

  show(event: ConversationEvent): void {
    const run = this.#runViews.get(event.runId);
    switch (event.type) {
      case "message-start":
        this.#getMessageView(event.messageId, event.role, run).root.ariaBusy = "true";
        break;
      case "text": {
        const view = this.#getMessageView(event.messageId, event.role, run);
        if (!view.isLocal) view.text.append(event.text);
        if (run && event.role !== "user") run.isWaiting = false;
        break;
      }
      case "message-end":
        this.#messageViews.get(event.messageId)?.root.removeAttribute("aria-busy");
        break;
      case "audio":
        this.addVoice(event.messageId, "assistant", getDurationMs(event) ?? 0, run);
        if (run) run.isWaiting = false;
        break;
      case "tool-call":
      case "tool-update":
      case "tool-done":
      case "tool-cancel":
        this.#showToolEvent(event, run);
        break;
      case "run-end":
        run?.showEnd(event);
        this.#runViews.delete(event.runId);
    }
    this.redraw();
  }

  showSentMessage({ messageId, runId, text }: PendingMessage, stored: Promise<void>): void {
    const view = this.#getMessageView(messageId, "user", this.#runViews.get(runId));
    const receipt = createElement("p", "receipt", "Sending");
    view.isLocal = true;
    view.text.append(text);
    view.root.append(receipt);
    stored.then(
      () => (receipt.textContent = "Stored"),
      (cause: unknown) => {
        const error = cause as HaipError;
        const isStored = error.code === "DUPLICATE_MESSAGE";
        this.#attributedErrors.add(error);
        receipt.textContent = isStored ? "Stored" : `Not sent. ${error.code}: ${error.message}`;
        receipt.classList.toggle("error", !isStored);
        this.redraw();
      },
    );
    this.#isAutoScrolling = true;
    this.redraw();
  }

  showStopRequest(runId: string): void {
    const run = this.#runViews.get(runId);
    if (run) run.isStopRequested = true;
    this.redraw();
  }

  addVoice(messageId: string, role: Role, durationMs: number, run?: RunView): void {
    const view = this.#getMessageView(`voice ${role} ${messageId}`, role, run);
    view.voiceMs += durationMs;
    view.root.classList.add("voice");
    view.text.textContent = view.voiceMs ? `Voice, ${(view.voiceMs / 1000).toFixed(1)} s` : "Voice";
    this.redraw();
  }

  showError(error: HaipError): void {
    // Deferred, because the client emits a rejected send's error before that send's promise settles.
    setTimeout(() => {
      if (!this.#attributedErrors.has(error)) this.showNotice(`${error.code}: ${error.message}`, true);
    });
  }

  showNotice(text: string, isError = false): void {
    const notice = createElement("p", isError ? "note error" : "note", text);
    // Deduplicated, because a full queue rejects 50 audio chunks per second.
    if (!this.#log.lastElementChild?.isEqualNode(notice)) this.#log.append(notice);
    this.redraw();
  }

  #showToolEvent(event: ToolEvent, run: RunView | undefined): void {
    let view = this.#toolCallViews.get(event.callId);
    // A model may reuse a call id in a later run.
    if (!view || event.type === "tool-call") {
      this.#toolCallViews.set(event.callId, (view = new ToolCallView()));
      run?.toolCalls.push(view);
      this.#appendItem(view.root, run);
    }
    view.show(event);
    if (run) run.isWaiting = event.type === "tool-done" || event.type === "tool-cancel";
  }

  #getMessageView(id: string, role: Role, run: RunView | undefined): MessageView {
    let view = this.#messageViews.get(id);
    if (!view) {
      const text = createElement("p", "text");
      text.dir = "auto";
      const author = createElement("h3", "", role === "user" ? "You" : "Agent");
      const root = createElement("article", `message ${role}`, author, text);
      this.#messageViews.set(id, (view = { root, text, voiceMs: 0, isLocal: false }));
      this.#appendItem(root, run);
    }
    return view;
  }

  #appendItem(item: HTMLElement, run: RunView | undefined): void {
    this.#log.append(item);
    if (run) item.after(run.statusLine);
  }
}
