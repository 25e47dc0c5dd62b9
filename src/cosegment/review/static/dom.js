// DOM and text utilities.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

export const getElement = (id) => document.getElementById(id);

export const cloneTemplate = (templateId) => getElement(templateId).content.firstElementChild.cloneNode(true);

export const pluralize = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

export function createSvgElement(tagName, attributes = {}) {
  const element = document.createElementNS(SVG_NAMESPACE, tagName);
  setAttributes(element, attributes);
  return element;
}

// Marks `button` as pressed, and its siblings as not pressed.
export function selectButton(button) {
  for (const sibling of button.parentElement.children) sibling.ariaPressed = sibling === button;
}

// Inverts the pressed state of `button`, and returns the new state.
export function toggleButton(button) {
  const isPressed = button.ariaPressed !== "true";
  button.ariaPressed = isPressed;
  return isPressed;
}
