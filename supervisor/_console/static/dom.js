// Making elements. All text enters the page here, as text nodes, so none of it can be markup.

// What would reorder the text around it, or hide in it: controls, direction overrides and tag characters.
const DECEPTIVE = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\u{e0000}-\u{e007f}]/gu;

/** The text, with each deceptive character spelt out. */
export function visible(text) {
  const code = (character) => character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return String(text).replace(DECEPTIVE, (character) => `‹U+${code(character)}›`);
}

/**
 * An element, as in h("a.button.primary", { href, onclick }, "Open").
 * An attribute or a child that is null, undefined or false is left out.
 */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

/** Replace an element's children. */
export function fill(element, ...children) {
  const given = children.flat(Infinity).filter(isGiven);
  element.replaceChildren();
  for (const child of given) element.append(child instanceof Node ? child : visible(child));
  return element;
}

/** As `fill`, but if nothing would change, the old children stay, and so do the focus and the selection. */
export function refill(element, ...children) {
  const draft = fill(element.cloneNode(), children);
  if (draft.isEqualNode(element)) return;
  const focusedLink = element.contains(document.activeElement) && document.activeElement.href;
  element.replaceChildren(...draft.childNodes);
  const links = [...element.querySelectorAll("a")];
  links.find((link) => link.href === focusedLink)?.focus({ preventScroll: true });
}

/** Call `load` once, when the element first comes near the window. */
export function whenSeen(element, load) {
  const observer = new IntersectionObserver(
    (entries) => {
      if (!entries.some((entry) => entry.isIntersecting)) return;
      observer.disconnect();
      load();
    },
    { rootMargin: "600px" },
  );
  observer.observe(element);
  return element;
}

function isGiven(value) {
  return value !== null && value !== undefined && value !== false;
}
