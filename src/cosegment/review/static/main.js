// Entry point of the review page.

import "./debounce.js"; // This must be first, so that its event listeners run before all others.
import "./propagation.js";
import "./editor.js";
import "./exports.js";
import "./shortcuts.js";
import "./class_names.js";
import { enqueueAction } from "./actions.js";
import { refreshState } from "./sync.js";

enqueueAction(refreshState);
