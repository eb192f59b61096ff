// Builds DOM nodes. A string always becomes a text node: nothing on this page is parsed as HTML.

export const byId = (id) => document.getElementById(id);

/** An element, from "tag.class.class", its children, and plain objects of its properties. */
export function h(name, ...parts) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const part of parts.flat()) {
    if (part instanceof Node || typeof part === "string") element.append(part);
    else if (part) Object.assign(element, part);
  }
  return element;
}

/** A horizontal bar of [class, amount] segments, which begin at `offset`. */
export function bar(segments, total, offset = 0) {
  const percent = (amount) => `${(100 * amount) / (total || 1)}%`;
  return h("div.bar", segments.map(([kind, amount], index) => {
    const segment = h(`span.${kind}`);
    segment.style.width = percent(amount);
    if (!index) segment.style.marginLeft = `min(${percent(offset)}, 100% - 2px)`;
    return segment;
  }));
}
