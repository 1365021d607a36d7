// Two minimal chat clients with one interface: `sendMessages(newMessages, onDelta)` resolves at the answer's end.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { Agent, request } from "node:http";
import { createRequire } from "node:module";

const WebSocket = createRequire(new URL("../../clients/typescript/", import.meta.url))("ws");

const DATA_TYPES = ["RUN_STARTED", "RUN_FINISHED", "RUN_ERROR", "MESSAGE_START", "MESSAGE_PART", "MESSAGE_END"];

export const buildMessage = (role, text) => ({ id: randomUUID(), role, parts: [{ type: "text", text }] });
export const buildBody = (messages) => ({ id: "c", messages, trigger: "submit-message" });

/** Posts its whole list to the route. */
export function createDirectClient(routeUrl) {
  const [agent, messages] = [new Agent({ keepAlive: true, noDelay: true }), []];
  const sendMessages = (newMessages, onDelta) =>
    new Promise((resolve, reject) => {
      messages.push(...newMessages);
      const readResponse = (response) => {
        let remainder = "";
        response.setEncoding("utf8").on("end", resolve).on("error", reject);
        response.on("data", (text) => {
          const events = (remainder + text).split("\n\n");
          remainder = events.pop();
          for (const event of events) {
            const chunk = event.startsWith("data: {") && JSON.parse(event.slice("data: ".length));
            if (chunk.type === "text-delta") onDelta(chunk.delta);
          }
        });
      };
      request(routeUrl, { method: "POST", agent }, readResponse)
        .on("error", reject)
        .end(JSON.stringify(buildBody(messages)));
    });
  return { sendMessages, [Symbol.dispose]: () => agent.destroy() };
}

/** Sends each list as a delta, with the `chat` extension. */
export async function connectGatewayClient(gateway, subject) {
  const socket = new WebSocket(
    `ws://${gateway.address}/haip/websocket?conversation=c&token=${gateway.signToken(subject)}`,
  );
  const [[{ socket: tcpSocket }]] = await Promise.all([once(socket, "upgrade"), once(socket, "open")]);
  const session = randomUUID();
  let [seq, ack, listLength] = [0, "0", 0];
  let [base, answer] = [undefined, Promise.withResolvers()];
  const sendFrame = (channel, type, payload, run_id) =>
    socket.send(
      JSON.stringify({ id: randomUUID(), session, seq: String(++seq), ack, ts: "0", channel, type, payload, run_id }),
    );

  socket.on("close", (code) => answer.reject(new Error(`the socket closed with ${code}`)));
  socket.on("message", (data) => {
    const { type, payload, seq } = JSON.parse(data);
    ack = seq;
    if (type === "MESSAGE_PART") answer.onDelta(payload.text);
    else if (type === "HAI" || type === "RUN_FINISHED") answer.resolve();
    else if (type === "PING") sendFrame("SYSTEM", "PONG", payload);
    else if (type.endsWith("ERROR")) answer.reject(new Error(`${payload.code}: ${payload.message}`));
  });
  const capabilities = { extensions: ["chat"] };
  sendFrame("SYSTEM", "HAI", { haip_version: "1.1.2", accept_major: [1], accept_events: DATA_TYPES, capabilities });
  await answer.promise;

  function sendMessages(newMessages, onDelta) {
    const runId = randomUUID();
    const request = { protocol: "ai-sdk", body: buildBody(null), messages: [[0, listLength], ...newMessages] };
    // One write for the turn.
    tcpSocket.cork();
    sendFrame("SYSTEM", "RUN_STARTED", { chat: { base, has_prompt: true } }, runId);
    for (const start of [
      { text: newMessages.at(-1).parts[0].text },
      { kind: "request", text: JSON.stringify(request) },
    ]) {
      const message_id = randomUUID();
      sendFrame("USER", "MESSAGE_START", { message_id, ...start }, runId);
      sendFrame("USER", "MESSAGE_END", { message_id }, runId);
    }
    tcpSocket.uncork();
    [base, listLength, answer] = [runId, listLength + newMessages.length, { ...Promise.withResolvers(), onDelta }];
    return answer.promise;
  }
  return { sendMessages, [Symbol.dispose]: () => socket.terminate() };
}
