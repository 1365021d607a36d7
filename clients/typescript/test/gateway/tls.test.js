import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { issueCertificate } from "../support/certificate.js";
import { Gateway, createToken } from "../support/gateway.js";

test("a client and a worker use wss:// once Node trusts the certificate", async (t) => {
  const { file, flags } = issueCertificate();
  const { address } = await Gateway.start(t, ...flags);
  const script = fileURLToPath(new URL("../support/tls-chat.js", import.meta.url));
  const chat = async (scheme, NODE_EXTRA_CA_CERTS) => {
    const args = [script, `${scheme}://${address}`, createToken(), createToken({ role: "agent" })];
    return (await promisify(execFile)(process.execPath, args, { env: { NODE_EXTRA_CA_CERTS }, signal: t.signal }))
      .stdout;
  };
  assert.match(await chat("wss"), /self.signed certificate/);
  for (const scheme of ["wss", "https"]) assert.equal(await chat(scheme, file), "IN PRIVATE\n");
});
