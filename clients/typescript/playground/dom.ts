export function getElement<T extends HTMLElement>(id: string, elementClass: new () => T): T {
  const candidate = document.getElementById(id);
  if (!(candidate instanceof elementClass))
    throw new Error(`element #${id} is missing, or is not an ${elementClass.name}`);
  return candidate;
}

/** Strings become text nodes, never markup. */
export function createElement<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className: string,
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const created = document.createElement(tag);
  created.className = className;
  created.append(...children);
  return created;
}

/** Returns a function that schedules `draw` for the next animation frame, coalescing repeated calls. */
export function throttleToAnimationFrame(draw: () => void): () => void {
  let isScheduled = false;
  return () => {
    if (isScheduled) return;
    isScheduled = true;
    requestAnimationFrame(() => {
      isScheduled = false;
      draw();
    });
  };
}
