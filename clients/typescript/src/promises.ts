export type Deferred<T> = PromiseWithResolvers<T>;

/** A promise whose rejection counts as handled, because the failure is also emitted as an event. */
export function createDeferred<T = void>(): Deferred<T> {
  const deferred = Promise.withResolvers<T>();
  deferred.promise.catch(ignoreError);
  return deferred;
}

export function ignoreError(): void {
  // The outcome is reported elsewhere.
}
