// Polls the server for changes, which other tabs and processes also make.

import { createIdleCheck } from "./actions.js";
import { getJson } from "./api.js";
import { getElement } from "./dom.js";
import { route } from "./route.js";
import { state, updateState } from "./state.js";

const IDLE_POLL_INTERVAL_MS = 1000;
const PROPAGATION_POLL_INTERVAL_MS = 200; // This is shorter, to animate the progress bar.

let pollTimer;
// Another program may have edited any mask while the window lacked the focus. Other polls check only the open image.
let shouldCheckAll = true;

// Fetches and applies all changes. Call this from a queued action.
export async function refreshState() {
  updateState(await fetchChanges());
  schedulePoll();
}

function fetchChanges() {
  const query = { since: state.revision, open_image: route.image, check_all: shouldCheckAll || null };
  shouldCheckAll = false;
  return getJson("/images", query);
}

function differsFromState(changes) {
  const hasChanged = (name) => JSON.stringify(changes[name]) !== JSON.stringify(state[name]);
  return ["revision", "propagation_status", "downloads"].some(hasChanged);
}

async function pollServer() {
  const isIdle = createIdleCheck();
  const errorBanner = getElement("connection-error");
  try {
    if (isIdle()) {
      const changes = await fetchChanges();
      // A response that overlapped an action may be older than that action's response, so it is discarded.
      if (isIdle() && differsFromState(changes)) updateState(changes);
      errorBanner.hidden = true;
    }
  } catch (error) {
    Object.assign(errorBanner, { textContent: error.message, hidden: false });
  }
  schedulePoll();
}

function schedulePoll() {
  clearTimeout(pollTimer);
  const interval = state.propagation_status.is_running ? PROPAGATION_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS;
  pollTimer = setTimeout(pollServer, interval);
}

addEventListener("focus", () => {
  shouldCheckAll = true;
  pollServer();
});
schedulePoll();
