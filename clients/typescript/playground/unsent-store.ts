export interface PendingMessage {
  messageId: string;
  runId: string;
  text: string;
}

/** The text that the gateway has not stored, for one subject and conversation. It survives a reload of the tab. */
export class UnsentStore {
  draft = "";
  pending: PendingMessage[] = [];
  /** False if storage is blocked or full, so that a reload would lose the text. */
  isSaved = true;
  readonly #key: string;

  constructor(subject: string, conversation: string) {
    this.#key = JSON.stringify(["haip-unsent", subject, conversation]);
    try {
      Object.assign(this, JSON.parse(sessionStorage.getItem(this.#key) ?? "{}"));
    } catch {
      this.isSaved = false;
    }
  }

  get text(): string {
    return [...this.pending.map(({ text }) => text), this.draft].filter(Boolean).join("\n\n");
  }

  save(): void {
    try {
      // Removed first, so that a failed write leaves no outdated text.
      sessionStorage.removeItem(this.#key);
      if (this.draft || this.pending.length) {
        sessionStorage.setItem(this.#key, JSON.stringify({ draft: this.draft, pending: this.pending }));
      }
      this.isSaved = true;
    } catch {
      this.isSaved = false;
    }
  }
}
