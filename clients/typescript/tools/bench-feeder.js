// A mock gateway that streams one message of pre-encoded parts as fast as the client's credit allows.
import { randomUUID } from "node:crypto";
import { WebSocketServer } from "ws";

const parts = Number(process.argv[2]);
const [session, run_id, message_id] = [randomUUID(), randomUUID(), randomUUID()];
const frames = [];

function addFrame(type, payload) {
  const header = { id: randomUUID(), session, seq: String(frames.length + 1), ts: String(Date.now()) };
  frames.push(Buffer.from(JSON.stringify({ ...header, ack: "1", channel: "AGENT", type, payload, run_id })));
}

addFrame("HAI", { haip_version: "1.1.2", accept_major: [1], accept_events: [] });
addFrame("MESSAGE_START", { message_id });
for (let index = 0; index < parts; index++) addFrame("MESSAGE_PART", { message_id, text: ` word${index % 1000}` });
addFrame("MESSAGE_END", { message_id });

const server = new WebSocketServer({ host: "127.0.0.1", port: 0 }, () => process.send(server.address().port));
server.on("connection", (socket, request) => {
  let next = 0;
  let allowed = 1;
  socket.on("message", (text) => {
    const { payload } = JSON.parse(text);
    allowed += payload.capabilities?.flow_control.initial_credit_messages ?? payload.add_messages ?? 0;
    request.socket.cork();
    while (next < Math.min(allowed, frames.length)) socket.send(frames[next++], { binary: false });
    request.socket.uncork();
  });
});
process.on("disconnect", () => process.exit());
