// Suppresses the second event of a double click, tap or key press if the first one changed the view.

const DOUBLE_CLICK_MS = 500; // The default of most operating systems.
const REACTION_TIME_MS = 250; // An earlier event cannot be a response to the new view.
const DOUBLE_CLICK_RADIUS = 16; // Screen pixels.

let lastEvent = null;
let transitionEvent = null; // The event that started the view transition.
let suppressionDeadline = 0;
let isSuppressing = false;

// Call this when the current event starts a view transition.
export function beginTransition() {
  transitionEvent = lastEvent;
  suppressionDeadline = performance.now() + DOUBLE_CLICK_MS;
}

// Call this when the new view is displayed.
export function endTransition() {
  suppressionDeadline = Math.max(suppressionDeadline, performance.now() + REACTION_TIME_MS);
}

function isDuplicateEvent(event) {
  if (event.type !== transitionEvent?.type || performance.now() > suppressionDeadline) return false;
  if (event.type === "keydown") return event.key === transitionEvent.key;
  const distance = Math.hypot(event.clientX - transitionEvent.clientX, event.clientY - transitionEvent.clientY);
  return distance < DOUBLE_CLICK_RADIUS;
}

function suppressEvent(event) {
  event.preventDefault();
  event.stopImmediatePropagation();
}

function handlePress(event) {
  isSuppressing = isDuplicateEvent(event);
  if (isSuppressing) return suppressEvent(event);
  lastEvent = event;
  transitionEvent = null;
}

// Canceling a pointerdown event does not cancel the click that follows it.
function handleClick(event) {
  if (isSuppressing && event.isTrusted) suppressEvent(event);
}

addEventListener("pointerdown", handlePress, { capture: true });
addEventListener("keydown", handlePress, { capture: true });
addEventListener("click", handleClick, { capture: true });
