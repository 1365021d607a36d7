type Listener<T> = (value: T) => void;

/** Typed events. `EventTarget` would allocate an `Event` for every frame and lose the types. */
export class Emitter<Events> {
  #listeners: { [Name in keyof Events]?: readonly Listener<Events[Name]>[] } = {};

  /** Returns a function that removes the listener. */
  on<Name extends keyof Events>(name: Name, listener: Listener<Events[Name]>): () => void {
    this.#listeners[name] = [...(this.#listeners[name] ?? []), listener];
    return () => {
      this.#listeners[name] = this.#listeners[name]?.filter((other) => other !== listener);
    };
  }

  emit<Name extends keyof Events>(name: Name, value: Events[Name]): void {
    for (const listener of this.#listeners[name] ?? []) {
      try {
        listener(value);
      } catch (error) {
        // Rethrown asynchronously, so that an exception in a listener cannot make the session drop a frame.
        queueMicrotask(() => {
          throw error;
        });
      }
    }
  }
}
