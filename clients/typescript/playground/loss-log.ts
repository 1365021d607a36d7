import { createElement, getElement } from "./dom.js";
import type { TraceEntry } from "./trace.js";

const MAX_LOSSES = 20;

/** A range of consecutive lost frames. */
interface Loss {
  session: string;
  firstSeq: number;
  lastSeq: number;
  firstType: string;
  lostAt: number;
  missingSeqs: Set<number>;
  row: HTMLElement;
}

/** Lists each loss and its recovery, newest first. Other traffic does not displace them. */
export class LossLog {
  readonly #list = getElement("losses", HTMLElement);
  readonly #losses: Loss[] = [];

  record({ frame: { session, seq, type }, outgoing, label }: TraceEntry): void {
    if (outgoing) return;
    const loss = this.#losses.find((candidate) => candidate.session === session && candidate.missingSeqs.has(seq));
    if (label !== "lost") {
      if (loss?.missingSeqs.delete(seq)) drawLoss(loss);
    } else if (!loss) this.#addLostFrame(session, seq, type);
  }

  #addLostFrame(session: string, seq: number, type: string): void {
    let [loss] = this.#losses;
    if (loss?.session !== session || !loss.missingSeqs.has(seq - 1) || loss.lastSeq !== seq - 1) {
      const [row, lostAt] = [createElement("li", ""), performance.now()];
      loss = { session, firstSeq: seq, lastSeq: seq, firstType: type, lostAt, missingSeqs: new Set(), row };
      this.#losses.unshift(loss);
      this.#list.prepend(row);
      this.#losses.splice(MAX_LOSSES)[0]?.row.remove();
    }
    loss.lastSeq = seq;
    loss.missingSeqs.add(seq);
    drawLoss(loss);
  }
}

function drawLoss({ firstSeq, lastSeq, firstType, lostAt, missingSeqs, row }: Loss): void {
  const frames = firstSeq === lastSeq ? `${firstSeq} ${firstType}` : `${firstSeq} to ${lastSeq}`;
  const elapsedMs = Math.round(performance.now() - lostAt);
  const outcome = missingSeqs.size
    ? ["not replayed yet"]
    : [createElement("span", "chip replayed", "replayed"), ` after ${elapsedMs} ms`];
  row.replaceChildren(
    createElement("span", "chip lost", "lost"),
    ` seq ${frames} `,
    createElement("span", "outcome", ...outcome),
  );
}
