import { fetchJson } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { buildLink } from "./settings.js";

const PAGE_SIZE = 20;

interface ConversationSummary {
  name: string;
  agent: string;
  updatedAt: string;
  preview: string;
  activeRun?: unknown;
}

interface ConversationPage {
  conversations: ConversationSummary[];
  nextCursor?: string;
}

/** The dialog that lists the subject's conversations, most recently active first. */
export function setUpConversationList(token: string, currentName: string): void {
  const dialog = getElement("chats", HTMLDialogElement);
  const list = getElement("chat-list", HTMLElement);
  const status = getElement("chat-list-status", HTMLElement);
  const moreButton = getElement("more-chats", HTMLButtonElement);
  let latestRequest: Promise<ConversationPage> | undefined;

  const showStatus = (text: string, isError = false) => {
    status.textContent = text;
    status.classList.toggle("error", isError);
  };
  const offerPage = (label: string, cursor: string | undefined) => {
    moreButton.hidden = false;
    moreButton.textContent = label;
    moreButton.onclick = () => void loadPage(cursor);
  };
  const loadPage = async (cursor?: string) => {
    moreButton.hidden = true;
    showStatus("Loading…");
    const query = new URLSearchParams({ limit: String(PAGE_SIZE), ...(cursor && { cursor }) });
    const request = (latestRequest = fetchJson<ConversationPage>(`conversations?${query.toString()}`, token));
    try {
      const { conversations, nextCursor } = await request;
      if (request !== latestRequest) return;
      list.append(...conversations.map((summary) => createListItem(summary, summary.name === currentName)));
      showStatus(list.childElementCount ? "" : "No conversations yet");
      if (nextCursor) offerPage("Show more", nextCursor);
    } catch (error) {
      if (request !== latestRequest) return;
      showStatus(`Cannot list conversations: ${(error as Error).message}`, true);
      offerPage("Retry", cursor);
    }
  };

  getElement("open-chats", HTMLButtonElement).onclick = () => {
    list.replaceChildren();
    dialog.showModal();
    void loadPage();
  };
  list.onclick = () => dialog.close();
}

function createListItem(summary: ConversationSummary, isCurrent: boolean): HTMLElement {
  const { name, agent, updatedAt, preview, activeRun } = summary;
  const time = new Date(updatedAt).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const details = [agent, time, ...(activeRun ? ["answering"] : [])].join(" · ");
  const link = createElement("a", "", createElement("span", "", preview || name), createElement("small", "", details));
  link.href = buildLink({ agent, conversation: name });
  if (isCurrent) link.ariaCurrent = "page";
  return createElement("li", "", link);
}
