// Client-side routing. The URL fragment stores the open image and the grid's filters.

const DEFAULT_ROUTE = { image: null, filter: "all", group: null, order: "confidence", search: "" };

// Has the properties of DEFAULT_ROUTE, and dispatches a "change" event after each navigation.
export const route = new EventTarget();

// Only opening an image from the grid adds a history entry, so Back always returns to the grid.
export function navigate(changes) {
  const target = { ...route, ...changes };
  if (route.image && !target.image && history.state?.fromGrid) {
    addEventListener("popstate", () => navigate(changes), { once: true });
    history.replaceState(null, ""); // This prevents a second call from going back further.
    return history.back();
  }
  const nonDefaultNames = Object.keys(DEFAULT_ROUTE).filter((name) => target[name] !== DEFAULT_ROUTE[name]);
  const url = `#${new URLSearchParams(nonDefaultNames.map((name) => [name, target[name]]))}`;
  if (target.image && !route.image) history.pushState({ fromGrid: true }, "", url);
  else history.replaceState(history.state, "", url);
  loadRouteFromUrl();
}

function loadRouteFromUrl() {
  Object.assign(route, DEFAULT_ROUTE);
  for (const [name, value] of new URLSearchParams(location.hash.slice(1))) {
    if (name in DEFAULT_ROUTE) route[name] = value;
  }
  route.dispatchEvent(new Event("change"));
}

addEventListener("popstate", loadRouteFromUrl);
loadRouteFromUrl();
