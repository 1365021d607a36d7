import { createHash } from "node:crypto";

/** Numbers in [0, 1) that depend only on the seed, from a xorshift generator. */
export function createSeededRandom(seed) {
  let state = createHash("sha256").update(String(seed)).digest().readInt32LE() | 1;
  return () => {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return (state >>> 0) / 2 ** 32;
  };
}
