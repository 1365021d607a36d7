/** A random UUID. */
export function newId(): string {
  if ((crypto as Partial<Crypto>).randomUUID) return crypto.randomUUID();
  // `randomUUID` is unavailable in an insecure context, such as a page served over HTTP on a LAN.
  const digits = Array.from(crypto.getRandomValues(new Uint8Array(30)), (byte) => (byte & 15).toString(16));
  return digits.join("").replace(/(.{8})(.{4})(.{3})(.{3})/, "$1-$2-4$3-8$4-");
}
