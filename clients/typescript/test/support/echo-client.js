// The client that `haip check --client` starts. It echoes each message and each audio chunk.
import { connect } from "haip-gateway-client";

const client = connect({ url: process.env.HAIP_URL, token: () => process.env.HAIP_TOKEN });
const texts = new Map();

client.on("event", (event) => {
  const { type, messageId } = event;
  if (type === "text") texts.set(messageId, (texts.get(messageId) ?? "") + event.text);
  if (type === "message-end" && texts.has(messageId)) client.send(texts.get(messageId));
  if (type === "audio") client.sendAudio(event.bytes, { mime: event.mime });
});
