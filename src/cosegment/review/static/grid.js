// The virtualized grid of overlays. Only rows near the viewport are in the DOM, regardless of the image count.

import { buildUrl } from "./api.js";
import { cloneTemplate, getElement, selectButton } from "./dom.js";
import { navigate, route } from "./route.js";
import { getBadge, getGroupCards, state } from "./state.js";

const MIN_CARD_WIDTH = 260; // CSS pixels.
const CAPTION_HEIGHT = 48; // CSS pixels.
const CARD_GAP = 12; // CSS pixels.
const MIN_COLUMN_COUNT = 2; // This takes precedence over MIN_CARD_WIDTH on narrow screens.
const THUMBNAIL_HEIGHT_RATIO = 0.75; // Fraction of the card's width.
const OVERSCAN_ROW_COUNT = 2; // Rows that are rendered above and below the viewport.
const LOW_CONFIDENCE_THRESHOLD = 0.5; // Below this, the confidence bar has the warning color.
const FILTERS = {
  all: (card) => !card.skip_reason,
  open: (card) => !card.skip_reason && !["accepted", "given"].includes(card.status),
  changed: (card) => card.changed_fraction > 0,
  missing: (card) => !card.skip_reason && !card.has_foreground,
  skipped: (card) => card.skip_reason,
  corrected: (card) => card.status === "corrected",
  accepted: (card) => card.status === "accepted",
};

const grid = getElement("grid");
const scroller = getElement("scroller");
const groupSelect = getElement("group");
const cardElements = new Map(); // By image ID.
let filteredCards = [];
let pendingScrollTop = Number(sessionStorage.scrollTop ?? 0); // Applied once the grid is loaded and displayed.

// Returns the IDs of the listed images that can be opened, in grid order.
export const getListedImageIds = () => filteredCards.filter(FILTERS.all).map((card) => card.id);

const normalizeText = (text) => text.normalize().toLowerCase();

// A card's name has no extension, so text with a dot is also matched against the image's and the mask's file names.
function matchesSearch({ name, extension }, searchText) {
  const names = searchText.includes(".") ? [name + extension, `${name}.png`] : [name];
  return names.some((candidate) => normalizeText(candidate).includes(searchText));
}

// Applies the route's group, search text, filter and order to the controls and the grid.
function applyFilters() {
  const groups = new Set([...state.cards.values()].map((card) => card.group));
  renderGroupOptions([...groups].sort());
  getElement("order").value = route.order;
  getElement("search").value = route.search;
  const searchText = normalizeText(route.search.trim());
  const matchingCards = getGroupCards().filter((card) => matchesSearch(card, searchText));
  for (const button of getElement("filters").children) {
    button.lastElementChild.textContent = matchingCards.filter(FILTERS[button.value]).length;
    if (button.value === route.filter) selectButton(button);
  }
  filteredCards = matchingCards.filter(FILTERS[route.filter] ?? FILTERS.all);
  if (route.order === "index") filteredCards.sort((a, b) => a.index - b.index);
  getElement("empty").hidden = filteredCards.length > 0;
  renderGrid();
}

function renderGroupOptions(groups) {
  // Replacing the options closes an open list, so do it only if they have changed.
  const currentGroups = [...groupSelect.options].slice(1).map((option) => option.value);
  if (JSON.stringify(groups) !== JSON.stringify(currentGroups)) {
    const options = groups.map((group) => new Option(group || "No group", group));
    groupSelect.replaceChildren(new Option("All groups"), ...options);
  }
  groupSelect.selectedIndex = 1 + groups.indexOf(route.group);
  groupSelect.hidden = groups.length < 2;
  if (groups.length && route.group !== null && !groupSelect.selectedIndex) navigate({ group: null });
}

// Displays another selection of cards, from its first row.
export function changeFilters(routeChanges) {
  pendingScrollTop = 0;
  navigate(routeChanges);
}

// Creates and positions the cards near the viewport.
function renderGrid() {
  if (!grid.clientWidth) return;
  const availableWidth = grid.clientWidth + CARD_GAP;
  const columnCount = Math.max(MIN_COLUMN_COUNT, Math.floor(availableWidth / (MIN_CARD_WIDTH + CARD_GAP)));
  const width = availableWidth / columnCount - CARD_GAP;
  const height = Math.round(THUMBNAIL_HEIGHT_RATIO * width) + CAPTION_HEIGHT;
  const rowHeight = height + CARD_GAP;
  grid.style.height = `${Math.ceil(filteredCards.length / columnCount) * rowHeight}px`;
  if (state.revision) {
    if (pendingScrollTop !== null) scroller.scrollTop = pendingScrollTop;
    pendingScrollTop = null;
    sessionStorage.scrollTop = scroller.scrollTop;
  }
  const firstRow = Math.max(0, Math.floor(scroller.scrollTop / rowHeight) - OVERSCAN_ROW_COUNT);
  const rowCount = Math.ceil(scroller.clientHeight / rowHeight) + 1 + 2 * OVERSCAN_ROW_COUNT;
  const visibleCards = filteredCards.slice(firstRow * columnCount, (firstRow + rowCount) * columnCount);

  removeCardElementsExcept(new Set(visibleCards.map((card) => card.id)));
  visibleCards.forEach((card, offset) => {
    const element = renderCard(card);
    const row = firstRow + Math.floor(offset / columnCount);
    const column = offset % columnCount;
    const box = { width, height, left: column * (width + CARD_GAP), top: row * rowHeight };
    for (const [property, pixels] of Object.entries(box)) element.style[property] = `${pixels}px`;
    if (grid.children[offset] !== element) grid.insertBefore(element, grid.children[offset] ?? null);
  });
}

function removeCardElementsExcept(visibleIds) {
  for (const [imageId, element] of cardElements) {
    if (visibleIds.has(imageId)) continue;
    element.querySelector("img").removeAttribute("src"); // This cancels a pending download.
    element.remove();
    cardElements.delete(imageId);
  }
}

// Returns the element of `card`, which is created or updated if necessary.
function renderCard(card) {
  const element = cardElements.get(card.id) ?? cloneTemplate("card-template");
  cardElements.set(card.id, element);
  if (element.card === card) return element;
  const isSkipped = Boolean(card.skip_reason);
  Object.assign(element, { card, value: card.id, title: card.name, disabled: isSkipped });
  const [image, skipReason, badge, caption, confidenceBar] = element.children;
  image.hidden = isSkipped;
  if (!isSkipped) image.src = buildUrl(`/images/${card.id}/overlay`, { version: card.version });
  skipReason.textContent = card.skip_reason;
  const { text, className } = getBadge(card);
  Object.assign(badge, { textContent: text, className: `badge ${className}` });
  caption.querySelector("bdi").textContent = card.name;
  caption.lastChild.textContent = isSkipped ? "" : card.confidence.toFixed(2);
  confidenceBar.style.setProperty("--fill", `${100 * card.confidence}%`);
  confidenceBar.classList.toggle("low-confidence", card.confidence < LOW_CONFIDENCE_THRESHOLD);
  return element;
}

state.addEventListener("change", applyFilters);
route.addEventListener("change", applyFilters);
scroller.addEventListener("scroll", renderGrid, { passive: true });
new ResizeObserver(renderGrid).observe(scroller);
for (const button of getElement("filters").children) button.onclick = () => changeFilters({ filter: button.value });
groupSelect.onchange = () => changeFilters({ group: groupSelect.selectedIndex ? groupSelect.value : null });
getElement("order").onchange = (event) => changeFilters({ order: event.target.value });
getElement("search").oninput = (event) => changeFilters({ search: event.target.value });
