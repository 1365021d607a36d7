const REQUEST_TIMEOUT_MS = 10_000;

/** Sends a GET request to the gateway's REST API. Rejects with the gateway's error message, if there is one. */
export async function fetchJson<Body>(path: string, token: string): Promise<Body> {
  const headers = { authorization: `Bearer ${token}` };
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  if (response.ok) return (await response.json()) as Body;
  const body = (await response.json().catch(() => undefined)) as { error?: { message?: string } } | undefined;
  throw new Error(body?.error?.message ?? `HTTP status ${response.status}`);
}
