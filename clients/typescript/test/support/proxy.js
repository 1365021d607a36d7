import { once } from "node:events";
import { createServer as createHttpServer } from "node:http";
import { connect, createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";

const SLICE_BYTES = 4096;

async function listen(t, server) {
  const sockets = new Set();
  server.on("connection", (socket) => sockets.add(socket));
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => (server.close(), sockets.forEach((socket) => socket.destroy())));
  return `ws://127.0.0.1:${server.address().port}`;
}

async function forward(source, destination, bytesPerSecond) {
  for await (const chunk of source) {
    for (let offset = 0; offset < chunk.length && !destination.destroyed; offset += SLICE_BYTES) {
      const slice = chunk.subarray(offset, offset + SLICE_BYTES);
      destination.write(slice);
      if (bytesPerSecond) await sleep((slice.length / bytesPerSecond) * 1000);
    }
  }
}

/** A TCP proxy to `gateway`. The rates are in bytes per second, and unlimited by default. */
export async function startThrottledProxy(gateway, { uploadRate, downloadRate }) {
  const proxy = { connectionCount: 0 };
  const server = createServer({ noDelay: true }, (client) => {
    proxy.connectionCount++;
    const upstream = connect({ host: "127.0.0.1", port: new URL(gateway.url).port, noDelay: true });
    const destroyBoth = () => (client.destroy(), upstream.destroy());
    for (const socket of [client, upstream]) socket.on("error", destroyBoth);
    forward(client, upstream, uploadRate).then(destroyBoth, destroyBoth);
    forward(upstream, client, downloadRate).then(destroyBoth, destroyBoth);
  });
  proxy.url = await listen(gateway.t, server);
  return proxy;
}

/** An HTTP server that responds to every request, including an upgrade, with `status`. */
export async function startStatusServer(t, status) {
  const result = { requestCount: 0 };
  const server = createHttpServer((_, response) => {
    result.requestCount++;
    response.writeHead(status, { "access-control-allow-origin": "*" }).end();
  });
  result.url = await listen(t, server);
  return result;
}
