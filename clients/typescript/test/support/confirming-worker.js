import { newId } from "haip-gateway-client";
import { Gateway } from "./gateway.js";
import { waitUntil } from "./wait-until.js";

/** Starts a gateway with a worker that answers "delete" with the output of the client's tool "confirm". */
export async function startConfirmingWorker(t) {
  const gateway = await Gateway.start(t);
  const worker = gateway.createWorker({
    async *reply({ text, conversation, runId }) {
      if (text !== "delete") return yield "hello";
      yield "Sure? ";
      const callId = newId();
      conversation.callTool({ callId, runId }, "confirm");
      yield await new Promise((resolve) => {
        conversation.on(
          "event",
          (event) => event.type === "tool-done" && event.callId === callId && resolve(event.result),
        );
      });
    },
  });
  await waitUntil(() => worker.state.status === "online");
  return gateway;
}
