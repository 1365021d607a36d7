import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { createTempDirectory } from "./gateway.js";

/** A self-signed certificate for 127.0.0.1: its file, and the flags that make a gateway serve it. */
export function issueCertificate() {
  const directory = createTempDirectory();
  const request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test";
  execFileSync("openssl", [...request.split(" "), "-addext", "subjectAltName=IP:127.0.0.1"], {
    cwd: directory,
    stdio: "pipe",
  });
  const file = join(directory, "cert");
  return { file, flags: ["--tls-cert", file, "--tls-key", join(directory, "key")] };
}
