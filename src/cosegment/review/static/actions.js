// A queue that runs the user's actions in order, and the message bar that reports their results.

import { getElement } from "./dom.js";

const MESSAGE_TIMEOUT_MS = 4000;

const messageBar = getElement("message");
let queue = Promise.resolve();
let enqueuedCount = 0;
let completedCount = 0;
let displayedError = null;
let messageTimer;

// Returns a promise that never rejects. Success dismisses an error that was displayed before this call.
export function enqueueAction(action) {
  const previousError = displayedError;
  const dismissPreviousError = () => {
    if (previousError && previousError === displayedError) showMessage("");
  };
  enqueuedCount++;
  queue = queue
    .then(action)
    .then(dismissPreviousError, showError)
    .then(() => completedCount++);
  return queue;
}

// Returns a predicate that is true if no action has been pending at any time since this call.
export function createIdleCheck() {
  const initialCount = completedCount;
  return () => enqueuedCount === initialCount;
}

// Displays `text` until the timeout. An empty string hides the message bar.
export function showMessage(text) {
  clearTimeout(messageTimer);
  displayedError = null;
  Object.assign(messageBar, { textContent: text, className: "", hidden: !text });
  messageTimer = setTimeout(() => (messageBar.hidden = true), MESSAGE_TIMEOUT_MS);
}

// Displays `error` until the user dismisses it or a later action succeeds.
export function showError(error) {
  clearTimeout(messageTimer);
  displayedError = error;
  Object.assign(messageBar, { textContent: error.message, className: "error", hidden: false });
}

messageBar.onclick = () => showMessage("");
addEventListener("unhandledrejection", (event) => showError(event.reason));
