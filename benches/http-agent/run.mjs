#!/usr/bin/env node
// Measures a gateway in front of a mock AI SDK route on loopback. See benches/README.md.
import { parseArgs } from "node:util";
import { measureGrowth } from "./growth.mjs";
import { measureLoad } from "./load.mjs";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    answers: { type: "string", default: "100,1000" },
    rate: { type: "string", default: "20" },
    seconds: { type: "string", default: "5" },
    turns: { type: "string", default: "200,2000" },
  },
});

function parseCounts(name) {
  const counts = values[name].split(",").map(Number);
  if (!counts.every((count) => Number.isInteger(count) && count > 0)) {
    throw new Error(`--${name} must have positive integers, but is ${values[name]}`);
  }
  return counts;
}

const rows = [];
if (positionals[0] === "load") {
  const [[chunksPerSecond], [seconds]] = [parseCounts("rate"), parseCounts("seconds")];
  for (const answerCount of parseCounts("answers"))
    rows.push(await measureLoad({ answerCount, chunksPerSecond, seconds }));
} else if (positionals[0] === "growth") {
  for (const turnCount of parseCounts("turns")) rows.push(await measureGrowth(turnCount));
} else {
  throw new Error("usage: run.mjs load [--answers N,N] [--rate N] [--seconds N] | growth [--turns N,N]");
}
console.table(rows);
