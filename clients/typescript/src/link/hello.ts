import { type Extension, FRAME_TYPES, type Payload } from "../wire/frame.js";
import { RECEIVE_WINDOW } from "./credit.js";

/** The payload of the local `HAI`. `lastReceived` is given only for a resume. */
export function buildHelloPayload(
  lastReceived: number | undefined,
  extensions: readonly Extension[] | undefined,
): Payload {
  return {
    haip_version: "1.1.2",
    accept_major: [1],
    accept_events: FRAME_TYPES,
    capabilities: {
      binary_frames: true,
      extensions,
      flow_control: { initial_credit_messages: RECEIVE_WINDOW.messages, initial_credit_bytes: RECEIVE_WINDOW.bytes },
    },
    last_rx_seq: lastReceived?.toString(),
  };
}
