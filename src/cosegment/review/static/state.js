// The client's copy of the server's state. Properties have the names of the server's JSON keys.

import { route } from "./route.js";

// Dispatches a "change" event after each update. Its detail is the open image's view, if that has changed.
export const state = Object.assign(new EventTarget(), {
  cards: new Map(), // By image ID, in ascending order of confidence.
  title: "",
  revision: 0,
  has_discovered_classes: false,
  last_propagation: null, // The propagation that can be undone.
  downloads: [], // The formats whose exports are up to date.
  propagation_status: { is_running: false },
});

// Merges a response into the state. Cards are reordered only by a complete list, so edits do not shift the grid.
export function updateState({ cards = [], is_complete: isComplete = false, open_view: openView, ...properties }) {
  if (isComplete) state.cards = new Map();
  for (const card of cards) state.cards.set(card.id, card);
  Object.assign(state, properties);
  state.dispatchEvent(new CustomEvent("change", { detail: openView }));
}

// Returns the cards of the selected group, or all cards if no group is selected.
export function getGroupCards() {
  return [...state.cards.values()].filter((card) => route.group === null || card.group === route.group);
}

// Returns the text and CSS class of the card's status badge.
export function getBadge(card) {
  if (card.skip_reason) return { text: "skipped", className: "absent" };
  if (card.status === "accepted" && !card.has_foreground) return { text: "not in this image", className: "accepted" };
  if (card.status) return { text: card.status, className: card.status };
  if (card.changed_fraction) return { text: `changed by ${Math.round(100 * card.changed_fraction)}%`, className: "changed" };
  if (!card.has_foreground) return { text: "object not found", className: "absent" };
  return { text: "", className: "" };
}
