/** The WebSocket URL of `path` on a gateway. `base` may have a path prefix, or already end in `path`. */
export function buildEndpointUrl(base: string | URL, path: string, query: Record<string, string | undefined>): string {
  const url = new URL(base, (globalThis as { location?: Location }).location?.href);
  if (!/^(http|ws)s?:$/.test(url.protocol))
    throw new TypeError(`url must start with ws://, wss://, http:// or https://, but its scheme is ${url.protocol}`);
  url.protocol = url.protocol.replace("http", "ws");
  url.hash = "";
  if (!url.pathname.endsWith(path)) url.pathname = url.pathname.replace(/\/$/, "") + path;
  for (const [name, value] of Object.entries(query)) if (value !== undefined) url.searchParams.set(name, value);
  return url.href;
}
