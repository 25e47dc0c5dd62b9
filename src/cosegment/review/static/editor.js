// The editor of one image's mask. An action applies to the image that was displayed when it began.

import { enqueueAction, showMessage } from "./actions.js";
import { buildUrl, getJson, postJson } from "./api.js";
import { showCorrespondences } from "./correspondence.js";
import { beginTransition, endTransition } from "./debounce.js";
import { createSvgElement, getElement, pluralize, selectButton, setAttributes, toggleButton } from "./dom.js";
import { addPointerHandlers, finishStroke } from "./gestures.js";
import { getListedImageIds } from "./grid.js";
import { navigate, route } from "./route.js";
import { getBadge, state, updateState } from "./state.js";
import { tabId } from "./tab_id.js";
import { fitView, zoomView } from "./viewport.js";

const ZOOM_FACTOR = 1.6; // Per click on a zoom button.
const INSTANCE_TOOL_HINTS = {
  add: "Drag a box around an object, or click on it.",
  delete: "Click on an object, or draw a line through several.",
  relabel: "Click on an object to give it the class in the list.",
  split: "Draw a line completely across an object.",
  join: "Draw a line from one object to the other.",
};

const canvas = getElement("canvas");
const classSelect = getElement("class");
const nextVersions = new Map(); // The version that each of this tab's edits produced, by the version that it replaced.

let view = null; // The server's latest description of the displayed image.
let transitionCount = 0; // Pending actions that will replace the displayed image.
let requestedImageId = null; // The value of route.image that was last handled.
let navigationIds = []; // The order of Previous and Next, which is that of the grid when the editor opened.
let activeTool = "object";
let isTypingClass = false; // Whether the class list is being operated with the keyboard.

// Enqueues an action that replaces the displayed image. Edits are rejected until it completes.
async function enqueueTransition(action) {
  finishStroke();
  transitionCount++;
  canvas.ariaBusy = true;
  await enqueueAction(action);
  transitionCount--;
  canvas.ariaBusy = transitionCount > 0;
}

// Returns whether the displayed image can be edited, and notifies the user during a transition.
function checkEditable() {
  if (transitionCount) showMessage("The next image is still loading, so the action was ignored.");
  return Boolean(view) && !transitionCount;
}

const getDisplayedImageId = () => view?.card.id ?? null;

// Opens or closes the editor to match route.image.
function handleRouteChange() {
  if (route.image === requestedImageId) return;
  requestedImageId = route.image;
  if (route.image === getDisplayedImageId() && !transitionCount) return;
  enqueueTransition(async () => {
    const imageId = route.image;
    if (imageId === getDisplayedImageId()) return;
    if (!imageId) return closeEditor();
    try {
      await loadImage(imageId);
    } catch (error) {
      if (route.image === imageId) navigate({ image: getDisplayedImageId() });
      throw error;
    }
  });
}

async function loadImage(imageId) {
  nextVersions.clear();
  const loadedView = await getJson(`/images/${imageId}`);
  const imagePath = `/images/${imageId}/original`;
  const image = new Image();
  image.src = buildUrl(imagePath, { version: loadedView.card.image_key });
  // A decoding error has no details, so repeat the request to throw the server's message.
  await image.decode().catch(() => getJson(imagePath));

  if (!view || !navigationIds.includes(imageId)) navigationIds = getListedImageIds();
  const size = { width: loadedView.width, height: loadedView.height };
  setAttributes(getElement("image"), { ...size, href: image.src });
  setAttributes(getElement("heatmap"), size);
  getElement("overview").hidden = true;
  getElement("editor").hidden = false;
  fitView(size);
  renderView(loadedView);
  // The length of a class's path data approximates its size.
  const [largestClass] = loadedView.classes.toSorted((a, b) => b.path.length - a.path.length);
  if (largestClass?.path) classSelect.value = largestClass.id;
  selectTool(activeTool);
  endTransition();
}

function closeEditor() {
  view = null;
  getElement("overview").hidden = false;
  getElement("editor").hidden = true;
  endTransition();
}

function renderView(newView) {
  view = newView;
  renderContours();
  renderClasses(view.classes);
  renderControls();
  updateState({ cards: [view.card] });
}

function renderContours() {
  const { width, height, mask, scribbles } = view;
  const pathsById = {
    "dimmed-background": `M-.5 -.5h${width}v${height}h${-width}Z${mask}`,
    contour: mask,
    "instance-boundaries": view.instance_boundaries,
    "previous-contour": view.previous_mask,
    "scribbles-object": scribbles.object,
    "scribbles-background": scribbles.background,
  };
  for (const [id, pathData] of Object.entries(pathsById)) setAttributes(getElement(id), { d: pathData });
}

// Updates the image's name and status line, and enables the applicable buttons.
function renderControls() {
  const { card } = view;
  const index = navigationIds.indexOf(card.id);
  const presentClassNames = view.classes.filter(({ path }) => path).map(({ name }) => name);
  const statusParts = [
    index >= 0 && `${index + 1} of ${navigationIds.length}`,
    view.instance_count > 1 && pluralize(view.instance_count, "object"),
    presentClassNames.join(", "),
    getBadge(card).text,
    view.previous_mask && "dashed: before",
  ];
  Object.assign(getElement("image-name"), { textContent: card.name, title: card.name });
  getElement("image-status").textContent = statusParts.filter(Boolean).join(" · ");
  getElement("previous").disabled = index <= 0;
  getElement("next").disabled = index === navigationIds.length - 1;
  getElement("clear").disabled = !["accepted", "corrected"].includes(card.status);
  getElement("undo").disabled = !view.authors.length;
  getElement("redo").disabled = !view.can_redo;
}

// Returns an SVG path in the class's color, with its name as the tooltip.
function createClassLayer({ name, color, path }) {
  const tooltip = createSvgElement("title");
  tooltip.textContent = name;
  const layer = createSvgElement("path", { d: path });
  layer.style.fill = color;
  layer.append(tooltip);
  return layer;
}

function renderClasses(classes) {
  getElement("class-layers").replaceChildren(...classes.filter(({ path }) => path).map(createClassLayer));
  // Replacing the options closes an open list, so do it only if they have changed.
  const signature = JSON.stringify(classes.map(({ id, name }) => [id, name]));
  if (classSelect.dataset.signature !== signature) {
    classSelect.replaceChildren(...classes.map(({ id, name }) => new Option(name, id)));
    classSelect.dataset.signature = signature;
  }
  classSelect.hidden = !classes.length;
  getElement("relabel").hidden = !classes.length;
}

// Displays changes to the open image that another tab, another process or a propagation has made.
function handleStateChange({ detail: updatedView }) {
  handleRouteChange();
  if (!view || transitionCount) return;
  const card = state.cards.get(view.card.id);
  if (!card || card.skip_reason) {
    showMessage(`${view.card.name} is no longer in the run.`);
    navigate({ image: null });
  } else if (card.image_key !== view.card.image_key) {
    enqueueTransition(() => loadImage(card.id));
  } else if (updatedView?.card.id === card.id) {
    renderView(updatedView);
  }
}

// The server rejects the edit unless `version` is null or the image's current version.
async function sendEdit(action, version, body) {
  const editedView = await postJson(`/images/${view.card.id}/${action}`, { version, tab: tabId }, body);
  nextVersions.set(editedView.previous_version, editedView.card.version);
  renderView(editedView);
}

// Returns the version to which this tab's own edits have advanced `version`. Any other change ends the chain.
function followOwnEdits(version) {
  for (const [previous, next] of nextVersions) if (previous === version) version = next;
  return version;
}

function submitStroke(stroke) {
  const body = { ...stroke, exact: getElement("exact").ariaPressed === "true", class: Number(classSelect.value) };
  // The user may press these buttons before the response arrives.
  getElement("undo").disabled = false;
  getElement("clear").disabled = false;
  return enqueueAction(async () => {
    const { version } = view.card;
    if (body.brush in INSTANCE_TOOL_HINTS) return sendEdit(body.brush, version, { ...body, brush: "object" });
    await sendEdit("draw", null, body);
    if (view.card.version === version) showMessage("That stroke changed nothing.");
  });
}

// Sends undo, redo or clear after this tab's pending edits, and asks before discarding another tab's edits.
// `selectDiscarded` maps the authors of the undo history to those whose edits the action discards.
function submitHistoryAction(action, selectDiscarded = () => []) {
  if (!checkEditable()) return;
  enqueueAction(async () => {
    const affectsOtherTab = selectDiscarded(view.authors).some((author) => author !== tabId);
    if (affectsOtherTab && !confirm("This discards edits that were made in another tab. Continue?")) return;
    await sendEdit(action, view.card.version);
  });
}

// Sends accept or absent for the displayed version with this tab's pending edits, then opens the next image.
function submitAcceptance(action) {
  if (!checkEditable()) return;
  const { version, id: imageId } = view.card;
  beginTransition();
  enqueueTransition(async () => {
    await sendEdit(action, followOwnEdits(version));
    if (route.image !== imageId) return;
    const nextImageId = getAdjacentImageId(1);
    navigate({ image: nextImageId ?? null });
    if (!nextImageId) showMessage("That was the last image.");
  });
}

const getAdjacentImageId = (offset) => navigationIds[navigationIds.indexOf(route.image) + offset];

function openAdjacentImage(offset) {
  const imageId = getAdjacentImageId(offset);
  if (route.image && imageId) navigate({ image: imageId });
}

function openClickedImage(event) {
  const imageId = event.target.closest("button:enabled")?.value;
  if (!imageId) return;
  beginTransition();
  navigate({ image: imageId });
}

function selectTool(toolName) {
  activeTool = toolName;
  const isExplainTool = toolName === "explain";
  selectButton(getElement(toolName));
  canvas.classList.toggle("explaining", isExplainTool);
  getElement("neighbors").hidden = !isExplainTool;
  if (isExplainTool) showCorrespondences(view.card.id, 0.5, 0.5);
}

addPointerHandlers({
  getBrush: () => (activeTool === "explain" ? null : activeTool),
  checkEditable,
  onStroke: submitStroke,
  onPoint: ({ x, y }) => showCorrespondences(view.card.id, x / view.width, y / view.height),
});

route.addEventListener("change", handleRouteChange);
state.addEventListener("change", handleStateChange);
for (const button of getElement("tools").children) {
  button.onclick = () => {
    selectTool(button.id);
    if (button.id in INSTANCE_TOOL_HINTS) showMessage(INSTANCE_TOOL_HINTS[button.id]);
  };
}
classSelect.onchange = () => {
  selectTool(["add", "relabel"].includes(activeTool) ? activeTool : "object");
  // Typing a name selects a class at each letter. Without the focus, the remaining letters would be shortcuts.
  if (!isTypingClass) classSelect.blur();
};
classSelect.onkeydown = (event) => {
  isTypingClass = true;
  if (event.key !== "Enter" && event.key !== "Escape") return;
  event.preventDefault();
  classSelect.blur();
};
classSelect.onpointerdown = classSelect.onblur = () => (isTypingClass = false);
getElement("close").onclick = () => {
  beginTransition();
  navigate({ image: null });
};
getElement("hide-mask").onclick = () => {
  const isMaskHidden = toggleButton(getElement("hide-mask"));
  canvas.classList.toggle("mask-hidden", isMaskHidden);
};
getElement("grid").onclick = openClickedImage;
getElement("traces").onclick = openClickedImage;
getElement("previous").onclick = () => openAdjacentImage(-1);
getElement("next").onclick = () => openAdjacentImage(1);
getElement("undo").onclick = () => submitHistoryAction("undo", (authors) => authors.slice(-1));
getElement("redo").onclick = () => submitHistoryAction("redo");
getElement("clear").onclick = () => submitHistoryAction("clear", (authors) => authors);
getElement("absent").onclick = () => submitAcceptance("absent");
getElement("accept").onclick = () => submitAcceptance("accept");
getElement("exact").onclick = () => toggleButton(getElement("exact"));
getElement("zoom-in").onclick = () => zoomView(ZOOM_FACTOR);
getElement("zoom-out").onclick = () => zoomView(1 / ZOOM_FACTOR);
getElement("fit").onclick = () => fitView();
