// A worker and a client on one gateway. Prints the answer, or the error of the first socket.
import { connect } from "haip-gateway-client";
import { serveAgent } from "haip-gateway-client/worker";

const [url, userToken, agentToken] = process.argv.slice(2);
const worker = serveAgent({ url, token: agentToken, name: "bot", reply: ({ text }) => text.toUpperCase() });
const client = connect({ url, token: userToken, agent: "bot" });
const failure = new Promise((done) => client.on("state", ({ reason }) => reason && done(reason.message)));
console.log(await Promise.race([client.ask("in private").text(), failure]));
client.close();
worker.close();
