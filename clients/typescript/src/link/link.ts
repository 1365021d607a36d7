import { HaipError, createTooLargeError } from "../errors.js";
import { getUtf8Length } from "../wire/bytes.js";
import {
  type Channel,
  type ControlType,
  type Extension,
  type Frame,
  type Payload,
  asNumber,
  asObject,
  getCapabilities,
  parseError,
  isData,
} from "../wire/frame.js";
import { newId } from "../wire/id.js";
import {
  type UnsequencedFrame,
  type EncodedFrame,
  LARGE_MESSAGE_LENGTH,
  encodeFrame,
  getEncodedLength,
} from "../wire/writer.js";
import { type Credit, CreditWindows, RECEIVE_WINDOW } from "./credit.js";
import { buildHelloPayload } from "./hello.js";
import { LossEstimator } from "./loss-estimator.js";
import { type OutgoingFrame, getMessageId } from "./outgoing.js";
import { TailLossProbe } from "./tail-loss-probe.js";
import { SendQueue } from "./send-queue.js";
import { type SentEntry, SentLog } from "./sent-log.js";
import { ReorderBuffer } from "./reorder-buffer.js";

const ACK_DELAY_MS = 200;
/** Exceeds the gateway's limit on open messages per session. */
const MAX_TRUNCATED_MESSAGES = 1024;
const SESSION_FATAL_CODES = ["RESUME_FAILED", "VERSION_INCOMPATIBLE", "SESSION_ENDED"];

/** The callbacks of a link's owner. Any of them may re-enter the link. */
export interface LinkHost {
  /** Epoch milliseconds, for `ts` only. */
  getTimestamp(): number;
  transmit(encodedFrame: EncodedFrame): void;
  /** The peer's `HAI` has arrived on this socket. */
  onHandshake(): void;
  /** Data frames, `HISTORY_END` and the session's first `HAI`, exactly once and in order. */
  deliver(frame: Frame): void;
  /** The peer sent an `ERROR` that does not refer to an unacknowledged frame. */
  reportError(error: HaipError): void;
  /** The session has failed permanently. */
  onFailure(error: HaipError): void;
}

/** State that is valid from the peer's `HAI` until the socket disconnects. */
interface NegotiatedState {
  helloSeq: number;
  binaryAudio: boolean;
  sendCredit: CreditWindows;
  receiveCredit: CreditWindows;
  pausedByPeer: Set<Channel>;
}

/**
 * One end of a session, with no I/O and no clock. Its owner passes in frames and the current time, and calls
 * `handleTimeout` at `deadline`.
 */
export class Link {
  #reorderBuffer = new ReorderBuffer();
  #queue = new SendQueue();
  #log = new SentLog();
  #probe = new TailLossProbe();
  #lossEstimator = new LossEstimator();
  #paused = new Set<Channel>();
  /** The `seq` of the frame that presumably caused close code 1009, or 0. */
  #oversizedSeq = 0;
  /** The ids of the latest messages that had an oversized frame discarded. */
  #truncatedMessageIds: string[] = [];
  /** The `seq` of out-of-order frames that were handled on arrival and are still in the reorder buffer. */
  #handledEarly = new Set<number>();
  /** The `seq` of the local `HAI` on this socket, or 0 while disconnected. */
  #helloSeq = 0;
  #negotiated: NegotiatedState | undefined;
  #ackAt = Infinity;
  /** Pending `sendBarrier` calls, in `seq` order. */
  #barriers: { seq: number; callback: () => void }[] = [];

  constructor(
    readonly session: string,
    private readonly host: LinkHost,
    private readonly extensions?: readonly Extension[],
  ) {}

  open(now: number): void {
    this.disconnect();
    this.#helloSeq = this.#log.lastSeq + 1;
    const lastReceived = this.#helloSeq > 1 ? this.#reorderBuffer.inOrderSeq : undefined;
    this.#sendControl("HAI", buildHelloPayload(lastReceived, this.extensions), now);
    for (const channel of this.#paused) this.#sendProbedControl("PAUSE_CHANNEL", { channel }, now);
  }

  disconnect(): void {
    if (this.#helloSeq) this.#reorderBuffer.disconnect();
    this.#helloSeq = 0;
    this.#negotiated = undefined;
    this.#ackAt = Infinity;
  }

  send(frame: OutgoingFrame, now: number): void {
    const truncatedIndex = this.#truncatedMessageIds.length
      ? this.#truncatedMessageIds.indexOf(getMessageId(frame) ?? "")
      : -1;
    if (truncatedIndex >= 0 && frame.type !== "MESSAGE_START") {
      frame.settle(createTooLargeError());
      return;
    }
    if (truncatedIndex >= 0) this.#truncatedMessageIds.splice(truncatedIndex, 1);
    this.#queue.push(frame);
    this.#sendQueued(now);
  }

  /** Pauses or resumes `channel` at the peer, on this socket and all later ones. */
  setPaused(channel: Channel, paused: boolean, now: number): void {
    if (paused === this.#paused.has(channel)) return;
    if (paused) this.#paused.add(channel);
    else this.#paused.delete(channel);
    this.#sendProbedControl(paused ? "PAUSE_CHANNEL" : "RESUME_CHANNEL", { channel }, now);
  }

  sendPing(now: number): void {
    this.#sendControl("PING", {}, now);
  }

  /**
   * Calls back, in order with `deliver`, when the peer has reached this point of the outgoing stream. Frames that are
   * delivered earlier were stored before the next frame that is sent. With no socket, the `ack` marks the point.
   */
  sendBarrier(callback: () => void, now: number): void {
    // With no socket, the next `seq` is the `HAI`'s, which the peer acknowledges before it sends its backlog.
    const seq = this.#log.lastSeq + (this.#helloSeq ? 1 : 2);
    this.#barriers.push({ seq, callback });
    this.#sendControl("PING", { nonce: String(seq) }, now);
  }

  requestReplay(from: number, to: number, now: number): void {
    this.#sendControl("REPLAY_REQUEST", { from_seq: String(from), to_seq: String(to) }, now);
  }

  receive(frame: Frame, now: number): void {
    if (!this.#helloSeq) return;
    if (!this.#negotiated) {
      // A handshake rejection belongs to no session, so its `seq` must not be counted.
      if (frame.type === "ERROR") {
        this.#handleError(frame);
        return;
      }
      if (frame.type === "HAI" && frame.seq > this.#reorderBuffer.inOrderSeq) this.#handleHello(frame, now);
    }
    this.#reorderFrame(frame, now);
    this.handleTimeout(now);
  }

  get deadline(): number {
    if (!this.#negotiated) return Infinity;
    return Math.min(this.#reorderBuffer.deadline, this.#ackAt, this.#probe.getDeadline(this.#log.acked));
  }

  handleTimeout(now: number): void {
    if (!this.#negotiated) return;
    for (let gap; (gap = this.#reorderBuffer.pollRequest(now));) {
      // Each request would queue another copy of a large frame that is still in transit. A `PONG` reveals a real loss.
      if (this.#reorderBuffer.isResendInFlight) this.sendPing(now);
      else this.requestReplay(...gap, now);
    }
    this.#sendQueued(now);
    if (now >= this.#probe.getDeadline(this.#log.acked)) {
      this.#probe.backOff();
      this.sendPing(now);
    }
    if (now >= this.#ackAt) this.#sendControl("FLOW_UPDATE", { channel: "SYSTEM" }, now);
  }

  /** The normalized size of the frame that `markLargestOversized` would select, or 0. */
  get largestUnackedSize(): number {
    return this.#log.largest?.size ?? 0;
  }

  /**
   * Call after close code 1009, which identifies no frame. Unless the next `HAI` shows that the largest frame was
   * received, a `PING` replaces it. The rest of its message is discarded too, so that truncated text never appears
   * complete. Returns false if no data frame can have been the cause.
   */
  markLargestOversized(): boolean {
    this.#oversizedSeq = this.#log.largest?.seq ?? 0;
    return this.#oversizedSeq > 0;
  }

  inspect(): LinkStatus {
    const negotiated = this.#negotiated;
    return {
      session: this.session,
      sent: this.#log.lastSeq,
      acked: this.#log.acked,
      received: this.#reorderBuffer.inOrderSeq,
      sendCredit: (channel) => negotiated && { ...negotiated.sendCredit.getCredit(channel) },
      receiveCredit: (channel) => negotiated && { ...negotiated.receiveCredit.getCredit(channel) },
    };
  }

  #handleHello(frame: Frame, now: number): void {
    const { binary_frames, flow_control } = getCapabilities(frame);
    const received = asNumber(frame.payload.last_rx_seq) ?? this.#log.acked;
    if (received < this.#log.acked || received > this.#log.lastSeq) {
      this.#failSession(
        new HaipError("RESUME_FAILED", `last_rx_seq ${received} is outside ${this.#log.acked}..${this.#log.lastSeq}`),
      );
      return;
    }
    this.#negotiated = {
      helloSeq: frame.seq,
      binaryAudio: (binary_frames ?? frame.payload.binary_frames) === true,
      sendCredit: new CreditWindows({
        messages: flow_control?.initial_credit_messages ?? Infinity,
        bytes: flow_control?.initial_credit_bytes ?? Infinity,
      }),
      receiveCredit: new CreditWindows(RECEIVE_WINDOW),
      pausedByPeer: new Set(),
    };
    this.#reorderBuffer.expectRetransmission(frame.seq, now);
    this.#probe.restart(now);
    this.#log.peerReceivedSeq = received;
    const discarded = this.#oversizedSeq > received ? this.#discardOversized(this.#oversizedSeq) : [];
    this.#oversizedSeq = 0;
    this.#requeueLargeFrames();
    this.#resend(received + 1, this.#helloSeq - 1);
    this.host.onHandshake();
    for (const frame of discarded) frame.settle(createTooLargeError());
  }

  #discardOversized(seq: number): OutgoingFrame[] {
    const oversized = this.#log.getRange(seq, seq)[0]?.frame;
    const messageId = oversized && getMessageId(oversized);
    if (messageId)
      this.#truncatedMessageIds = [messageId, ...this.#truncatedMessageIds.slice(0, MAX_TRUNCATED_MESSAGES)];
    const isDiscarded = (frame: OutgoingFrame) =>
      frame === oversized || (!!messageId && getMessageId(frame) === messageId);
    const discarded = this.#queue.remove(isDiscarded);
    for (const sent of this.#log.getRange(this.#log.peerReceivedSeq + 1, Infinity)) {
      if (!sent.frame || !isDiscarded(sent.frame)) continue;
      discarded.push(sent.frame);
      this.#replaceWithPing(sent);
    }
    return discarded;
  }

  /**
   * The gateway closes a socket whose gap makes no progress for 10 s, which one large retransmission on a slow link
   * would exceed. So pings fill the gap, and that frame and all later data frames are sequenced again.
   */
  #requeueLargeFrames(): void {
    const unreceived = this.#log.getRange(this.#log.peerReceivedSeq + 1, Infinity).filter(({ frame }) => frame);
    const index = unreceived.findIndex(({ encodedFrame }) => getEncodedLength(encodedFrame) > LARGE_MESSAGE_LENGTH);
    if (index < 0) return;
    const requeued = unreceived.slice(index);
    this.#queue.prepend(requeued.flatMap(({ frame }) => frame ?? []));
    for (const sent of requeued) this.#replaceWithPing(sent);
  }

  #replaceWithPing(sent: SentEntry): void {
    sent.frame = undefined;
    sent.encodedFrame = this.#encode({ channel: "SYSTEM", type: "PING", payload: {} }, newId(), sent.seq);
  }

  #reorderFrame(frame: Frame, now: number): void {
    if (!this.#helloSeq) return;
    const seqClass = this.#reorderBuffer.accept(frame);
    if (seqClass === "duplicate") return;
    if (seqClass === "out-of-order" && isUrgent(frame) && !this.#handledEarly.has(frame.seq)) {
      this.#handledEarly.add(frame.seq);
      this.#handleUrgent(frame, now);
    }
    const first = seqClass === "in-order" ? frame : this.#reorderBuffer.popInOrder();
    for (let next = first; next; next = this.#reorderBuffer.popInOrder()) this.#handleInOrder(next, now);
    this.#reorderBuffer.updateDeadline(!!first, now);
  }

  #handleInOrder(frame: Frame, now: number): void {
    if (isData(frame.type)) {
      this.#scheduleAck(now);
      this.#returnCredit(frame, now);
      this.host.deliver(frame);
    } else if (isUrgent(frame)) {
      if (!this.#handledEarly.delete(frame.seq)) this.#handleUrgent(frame, now);
    } else if (frame.type === "HAI") {
      if (frame.seq === 1) this.host.deliver(frame);
    } else if (frame.type === "HISTORY_END") {
      this.#scheduleAck(now);
      this.host.deliver(frame);
    } else if (frame.type === "PONG") this.#releaseBarriers(asNumber(frame.payload.nonce) ?? 0);
    else this.#handleFlow(frame, now);
    // Acks apply only in order: one that overtook a frame's rejection would report that frame as stored. A
    // retransmitted frame has the current `ack`, which would overtake the frames between it and the `HAI`.
    if (frame.ack > this.#log.acked && frame.seq >= (this.#negotiated?.helloSeq ?? Infinity)) {
      this.#releaseBarriers(frame.ack);
      this.#log.acknowledge(frame.ack);
    }
  }

  #releaseBarriers(seq: number): void {
    while ((this.#barriers[0]?.seq ?? Infinity) <= seq) this.#barriers.shift()?.callback();
  }

  #handleUrgent(frame: Frame, now: number): void {
    const { type, payload } = frame;
    if (type === "PING") this.#sendControl("PONG", payload, now);
    else if (type === "ERROR") this.#handleError(frame);
    // A request from an earlier socket was answered by the handshake.
    else if (this.#getNegotiatedState(frame)) {
      this.#lossEstimator.recordReplayRequest();
      this.#resend(asNumber(payload.from_seq) ?? 1, asNumber(payload.to_seq) ?? Infinity);
    }
  }

  #handleError(frame: Frame): void {
    const error = parseError(frame);
    if (
      SESSION_FATAL_CODES.includes(error.code) ||
      (error.code === "REPLAY_TOO_OLD" && this.#reorderBuffer.isWaitingForReplay)
    ) {
      this.#failSession(error);
      return;
    }
    // This error is for clients that never grant credit. This link's grants are in flight, behind a gap.
    if (error.code === "CREDIT_EXHAUSTED") return;
    const relatedId = frame.payload.related_id ?? asObject(frame.payload.detail)?.related_id;
    const rejected = this.#log.unacked.find((sent) => sent.frame && sent.frame.id === relatedId)?.frame;
    // After a socket-fatal error the frame's `seq` is not consumed, and the resume retransmits it.
    if (rejected && !isSocketFatal(error.code)) rejected.settle(error);
    else this.host.reportError(error);
  }

  #handleFlow(frame: Frame, now: number): void {
    const { type, payload } = frame;
    const messages = asNumber(payload.add_messages) ?? 0;
    const bytes = asNumber(payload.add_bytes) ?? 0;
    if (!(messages || bytes || type === "PAUSE_CHANNEL" || type === "RESUME_CHANNEL")) return;
    this.#scheduleAck(now);
    const negotiated = this.#getNegotiatedState(frame);
    const channel = String(payload.channel);
    if (type === "PAUSE_CHANNEL") negotiated?.pausedByPeer.add(channel);
    else if (type === "RESUME_CHANNEL") negotiated?.pausedByPeer.delete(channel);
    else negotiated?.sendCredit.add(channel, messages, bytes);
  }

  #returnCredit(frame: Frame, now: number): void {
    const { channel } = frame;
    const windows = this.#getNegotiatedState(frame)?.receiveCredit;
    windows?.add(channel, -1, -frame.cost);
    const grant = windows?.refill(channel);
    if (!grant) return;
    this.#sendProbedControl(
      "FLOW_UPDATE",
      { channel, add_messages: grant.messages, add_bytes: grant.bytes || undefined },
      now,
    );
  }

  /** Frames sequenced before this socket's `HAI` neither consume nor grant credit. */
  #getNegotiatedState(frame: Frame): NegotiatedState | undefined {
    return this.#negotiated && frame.seq > this.#negotiated.helloSeq ? this.#negotiated : undefined;
  }

  #scheduleAck(now: number): void {
    this.#ackAt = Math.min(this.#ackAt, now + ACK_DELAY_MS);
  }

  #sendQueued(now: number): void {
    for (let negotiated; !this.#queue.isEmpty && (negotiated = this.#negotiated);) {
      const { sendCredit, pausedByPeer } = negotiated;
      if (this.#log.lastSeq - Math.max(this.#log.acked, this.#log.peerReceivedSeq) >= this.#lossEstimator.window)
        return;
      const frame = this.#queue.take((channel) => !pausedByPeer.has(channel) && sendCredit.hasCredit(channel));
      if (!frame) return;
      frame.isSequenced = true;
      const encodedFrame = this.#assignSeq(frame, frame, now);
      sendCredit.add(frame.channel, -1, -(frame.audio?.length ?? getUtf8Length(encodedFrame.text)));
      this.#probe.awaitAck(this.#log.lastSeq);
      this.#transmit(encodedFrame);
    }
  }

  /** Sends a control frame under the tail loss probe, because the peer would block indefinitely if it were lost. */
  #sendProbedControl(type: ControlType, payload: Payload, now: number): void {
    if (this.#helloSeq) this.#probe.awaitAck(this.#log.lastSeq + 1);
    this.#sendControl(type, payload, now);
  }

  #sendControl(type: ControlType, payload: Payload, now: number): void {
    if (this.#helloSeq) this.#transmit(this.#assignSeq({ channel: "SYSTEM", type, payload }, undefined, now));
  }

  #assignSeq(unsequencedFrame: UnsequencedFrame, frame: OutgoingFrame | undefined, now: number): EncodedFrame {
    const seq = this.#log.lastSeq + 1;
    const encodedFrame = this.#encode(unsequencedFrame, frame?.id ?? newId(), seq);
    this.#log.push({ seq, encodedFrame, frame });
    this.#probe.recordSend(now);
    this.#lossEstimator.recordSend();
    this.#ackAt = Infinity;
    return encodedFrame;
  }

  #encode(unsequencedFrame: UnsequencedFrame, id: string, seq: number): EncodedFrame {
    const header = {
      id,
      session: this.session,
      seq,
      ack: this.#reorderBuffer.inOrderSeq,
      ts: this.host.getTimestamp(),
    };
    return encodeFrame(unsequencedFrame, header, this.#negotiated?.binaryAudio ?? true);
  }

  #resend(from: number, to: number): void {
    for (const { encodedFrame } of this.#log.getRange(from, to)) this.#transmit(encodedFrame);
  }

  #transmit(encodedFrame: EncodedFrame): void {
    this.host.transmit(encodedFrame);
    if (this.#negotiated && this.#lossEstimator.shouldSendTwice) this.host.transmit(encodedFrame);
  }

  #failSession(error: HaipError): void {
    this.disconnect();
    this.host.onFailure(error);
  }
}

/** A session's counters. Credit is undefined while disconnected. */
export interface LinkStatus {
  session: string;
  sent: number;
  acked: number;
  received: number;
  sendCredit: (channel: Channel) => Credit | undefined;
  receiveCredit: (channel: Channel) => Credit | undefined;
}

/** Errors after which the gateway closes the socket but keeps the session. */
export function isSocketFatal(code: string): boolean {
  return code === "SEQ_VIOLATION" || code === "FLOW_CONTROL_VIOLATION";
}

function isUrgent({ type }: Frame): boolean {
  return type === "PING" || type === "REPLAY_REQUEST" || type === "ERROR";
}
