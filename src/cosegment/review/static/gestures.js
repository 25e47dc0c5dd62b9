// Mouse, pen and touch input on the canvas. One pointer draws; two, or a secondary button, pan and zoom.

import { createSvgElement, getElement, setAttributes } from "./dom.js";
import { getPixelScale, panView, toImagePoint, zoomView } from "./viewport.js";

const WHEEL_DELTA_PER_DOUBLING = 400; // The scroll distance that doubles the zoom.

const canvas = getElement("canvas");
const activePointers = new Map(); // The last event of each pressed pointer, by pointer ID.
let activeStroke = null;
let isSpacePressed = false;

// `getBrush()` returns the active drawing tool, or null if pointer positions go to `onPoint` instead.
// `onStroke` returns a promise, and the stroke's preview is displayed until it resolves.
export function addPointerHandlers({ getBrush, checkEditable, onStroke, onPoint }) {
  canvas.onpointerdown = (event) => {
    getSelection().removeAllRanges(); // The browser would drag selected text, which cancels the pointer.
    canvas.setPointerCapture(event.pointerId);
    activePointers.set(event.pointerId, event);
    cancelStroke();
    if (activePointers.size > 1 || isPanGesture(event)) return;
    const brush = getBrush();
    if (!brush) onPoint(toImagePoint(event));
    else if (checkEditable()) startStroke(event, brush, onStroke);
  };

  canvas.onpointermove = (event) => {
    const point = toImagePoint(event);
    const brush = getBrush();
    setAttributes(getElement("brush-cursor"), { cx: point.x, cy: point.y, r: getBrushWidth() / 2, class: brush ?? "" });
    const previousEvent = activePointers.get(event.pointerId);
    if (previousEvent) {
      activePointers.set(event.pointerId, event);
      if (activeStroke) return extendStroke([...(event.getCoalescedEvents?.() ?? []), event]);
      if (activePointers.size === 2) return handlePinch(previousEvent, event);
      if (isPanGesture(event)) return panView(event.clientX - previousEvent.clientX, event.clientY - previousEvent.clientY);
    }
    if (!brush) onPoint(point);
  };

  canvas.onpointerup = (event) => {
    activePointers.delete(event.pointerId);
    finishStroke();
  };
}

// Submits the active stroke, if there is one, with the points that it has so far.
export function finishStroke() {
  if (!activeStroke) return;
  const { preview, onStroke, ...stroke } = activeStroke;
  activeStroke = null;
  onStroke(stroke).then(() => preview.remove());
}

const isPanGesture = (event) => isSpacePressed || event.buttons > 1;

// Returns the brush's diameter in image pixels. The slider sets it in screen pixels.
const getBrushWidth = () => getElement("brush").valueAsNumber * getPixelScale();

function startStroke(event, brush, onStroke) {
  const width = getBrushWidth();
  const preview = createSvgElement("polyline", { class: brush, "stroke-width": width });
  getElement("stroke-previews").append(preview);
  activeStroke = { preview, onStroke, brush, width, points: [] };
  extendStroke([event, event]); // A polyline needs two points to be visible.
}

function extendStroke(events) {
  const { points, brush, preview } = activeStroke;
  points.push(...events.map(toImagePoint).map(({ x, y }) => [x, y]));
  const [left, top] = points[0];
  const [right, bottom] = points.at(-1);
  const boxVertices = [left, top, right, top, right, bottom, left, bottom, left, top];
  preview.setAttribute("points", (brush === "add" ? boxVertices : points).join(" "));
}

function cancelStroke() {
  activeStroke?.preview.remove();
  activeStroke = null;
}

// Pans with the midpoint of two pointers, and zooms with their distance.
function handlePinch(previousEvent, event) {
  const anchor = [...activePointers.values()].find((pointer) => pointer !== event);
  const measureDistance = ({ clientX, clientY }) => Math.hypot(clientX - anchor.clientX, clientY - anchor.clientY) || 1;
  const midpoint = { clientX: (event.clientX + anchor.clientX) / 2, clientY: (event.clientY + anchor.clientY) / 2 };
  panView((event.clientX - previousEvent.clientX) / 2, (event.clientY - previousEvent.clientY) / 2);
  zoomView(measureDistance(event) / measureDistance(previousEvent), toImagePoint(midpoint));
}

function handleWheel(event) {
  event.preventDefault();
  zoomView(2 ** (-event.deltaY / WHEEL_DELTA_PER_DOUBLING), toImagePoint(event));
}

function handleSpaceKey(event) {
  if (event.key !== " " || !canvas.matches(":hover")) return;
  event.preventDefault();
  isSpacePressed = event.type === "keydown";
}

canvas.onpointercancel = (event) => {
  activePointers.delete(event.pointerId);
  cancelStroke();
};
canvas.oncontextmenu = canvas.ondragstart = (event) => event.preventDefault();
canvas.onpointerleave = () => (isSpacePressed = false);
canvas.addEventListener("wheel", handleWheel, { passive: false });
addEventListener("keydown", handleSpaceKey);
addEventListener("keyup", handleSpaceKey);
