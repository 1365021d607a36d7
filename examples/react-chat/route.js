// An ordinary AI SDK route. Nothing in it refers to the gateway.
import { convertToModelMessages, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";
import { scriptedModel } from "./scripted-model.js";

const refund = tool({
  description: "Refunds an order",
  inputSchema: z.object({ orderId: z.string() }),
  needsApproval: true,
  execute: ({ orderId }) => `Order ${orderId} was refunded`,
});

export async function POST(request) {
  const { messages } = await request.json();
  const result = streamText({
    model: process.env.MODEL ?? scriptedModel,
    messages: await convertToModelMessages(messages, { ignoreIncompleteToolCalls: true }),
    tools: { refund },
    stopWhen: stepCountIs(5),
    abortSignal: request.signal,
  });
  return result.toUIMessageStreamResponse();
}
