// The header, whose buttons propagate the corrections ("Apply") and undo a propagation.

import { enqueueAction, showError, showMessage } from "./actions.js";
import { postJson } from "./api.js";
import { getElement, pluralize } from "./dom.js";
import { changeFilters } from "./grid.js";
import { navigate, route } from "./route.js";
import { getGroupCards, state } from "./state.js";
import { refreshState } from "./sync.js";

let isAwaitingResult = false; // Whether this tab started the propagation, and so must report its result.

function renderHeader() {
  const { is_running: isRunning, completed_count: completedCount, total_count: totalCount } = state.propagation_status;
  const pendingCount = getGroupCards().filter((card) => card.pending).length;
  const pendingText = pendingCount ? `${pluralize(pendingCount, "image")} corrected, not yet applied` : "";
  document.title = `${state.title} · Cosegment`;
  getElement("title").textContent = state.title;
  getElement("pending").textContent = isRunning ? "Applying…" : pendingText;
  getElement("apply").firstChild.textContent = route.group === null ? "Apply to all" : "Apply to group";
  getElement("apply").disabled = isRunning;
  getElement("undo-apply").hidden = !canUndoPropagation() || isRunning;
  Object.assign(getElement("progress"), { hidden: !isRunning, value: completedCount / totalCount || 0 });
  if (isAwaitingResult && !isRunning) reportResult();
}

// Undoing must not change masks outside the selected group.
function canUndoPropagation() {
  return state.last_propagation?.groups.every((group) => route.group === null || group === route.group);
}

const hasChangedMasks = () => getGroupCards().some((card) => card.changed_fraction);

function describeChanges({ changed_count: changedCount, slightly_changed_count: slightCount }) {
  const sentences = [
    changedCount && `${pluralize(changedCount, "mask")} changed.`,
    slightCount && `${pluralize(slightCount, changedCount ? "other mask" : "mask")} changed only slightly.`,
  ];
  return sentences.filter(Boolean).join(" ") || "No mask changed.";
}

function reportResult() {
  isAwaitingResult = false;
  const { error } = state.propagation_status;
  if (error) return showError(new Error(error));
  if (!state.last_propagation) return; // Another tab or process has already replaced the result.
  if (hasChangedMasks() && !route.image) changeFilters({ filter: "changed", search: "" });
  showMessage(describeChanges(state.last_propagation));
}

function startPropagation() {
  const { group } = route;
  enqueueAction(async () => {
    await postJson("/propagation", { group });
    await refreshState();
    isAwaitingResult = true;
    renderHeader();
  });
}

function undoPropagation() {
  const { run, groups } = state.last_propagation;
  const { group } = route;
  enqueueAction(async () => {
    await postJson("/propagation/undo", { run, group });
    await refreshState();
    if (route.filter === "changed" && !hasChangedMasks()) changeFilters({ filter: "all" });
    showMessage(`Undone${groups.length === 1 && groups[0] ? ` in ${groups[0]}` : ""}. Your corrections stay on their images.`);
  });
}

state.addEventListener("change", renderHeader);
route.addEventListener("change", renderHeader);
getElement("apply").onclick = startPropagation;
getElement("undo-apply").onclick = undoPropagation;
