// Keyboard shortcuts. A key activates the visible control with that data-key, unless the focused control uses it.

import { getElement } from "./dom.js";

const KEY_ALIASES = { escape: "esc", arrowleft: "←", arrowright: "→", "=": "+" };
const BRUSH_WIDTH_STEPS = { "[": -3, "]": 3 }; // Screen pixels.
const REPEATABLE_KEYS = ["←", "→", "+", "-"]; // Auto-repeat of other keys could accept unseen masks.

// Returns the event's value of data-key, or null if the key combination belongs to the browser.
function getShortcutName({ key, shiftKey, ctrlKey, metaKey, altKey }) {
  const name = KEY_ALIASES[key.toLowerCase()] ?? key.toLowerCase();
  if (name === "z" && shiftKey) return "y";
  // Some keyboard layouts need Alt or AltGr for brackets.
  if (name in BRUSH_WIDTH_STEPS && !metaKey) return name;
  const isBrowserShortcut = altKey || ((ctrlKey || metaKey) && name !== "z" && name !== "y");
  return isBrowserShortcut ? null : name;
}

function isHandledByControl(focusedElement, shortcutName) {
  if (focusedElement.matches("[type=range]")) return ["←", "→", "enter"].includes(shortcutName);
  if (focusedElement.matches("select, input") || document.querySelector("dialog[open]")) return true;
  return shortcutName === "enter" && focusedElement.matches("button, a");
}

function handleKeyDown(event) {
  const name = getShortcutName(event);
  if (!name || isHandledByControl(event.target, name)) return;
  if (name in BRUSH_WIDTH_STEPS) {
    getElement("brush").valueAsNumber += BRUSH_WIDTH_STEPS[name];
    return;
  }
  const control = [...document.querySelectorAll("[data-key]")].find((element) => element.dataset.key === name);
  if (!control?.checkVisibility()) return;
  event.preventDefault();
  if (control.matches("input")) control.select();
  else if (!event.repeat || REPEATABLE_KEYS.includes(name)) control.click();
}

// Enter would activate a button again if it kept the focus after a pointer click. Tab still focuses it.
function blurClickedButton(event) {
  const isPointerClick = event.detail > 0;
  if (isPointerClick) event.target.closest("button")?.blur();
}

addEventListener("keydown", handleKeyDown);
addEventListener("click", blurClickedButton);
