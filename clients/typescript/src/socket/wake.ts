/**
 * Calls `wake` when the browser comes online or the tab becomes visible. Returns a function that removes the listeners.
 */
export function addWakeListener(wake: () => void): () => void {
  const scope = globalThis as Partial<Pick<Window, "addEventListener" | "document">>;
  const controller = new AbortController();
  const options = { signal: controller.signal };
  const wakeIfVisible = () => {
    if (!scope.document?.hidden) wake();
  };
  scope.addEventListener?.("online", wake, options);
  scope.document?.addEventListener("visibilitychange", wakeIfVisible, options);
  return () => controller.abort();
}
