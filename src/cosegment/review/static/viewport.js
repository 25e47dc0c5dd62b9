// Pan and zoom of the SVG canvas, whose user units are image pixels.

import { getElement, setAttributes } from "./dom.js";

const MIN_VIEW_SIZE = 24; // Image pixels along the longer edge at maximum zoom.

const canvas = getElement("canvas");
let imageSize = { width: 1, height: 1 };
let viewBox = { x: 0, y: 0, ...imageSize };

// Displays the whole image. Pass its size if the image has changed.
export function fitView({ width, height } = imageSize) {
  imageSize = { width, height };
  setViewBox({ x: 0, y: 0, ...imageSize });
}

// Magnifies by `factor` around the image point `center`, which defaults to the center of the view.
export function zoomView(factor, center = { x: viewBox.x + viewBox.width / 2, y: viewBox.y + viewBox.height / 2 }) {
  const minScale = MIN_VIEW_SIZE / Math.max(viewBox.width, viewBox.height);
  const maxScale = imageSize.width / viewBox.width;
  const scale = Math.min(Math.max(1 / factor, minScale), maxScale);
  setViewBox({
    x: center.x + (viewBox.x - center.x) * scale,
    y: center.y + (viewBox.y - center.y) * scale,
    width: viewBox.width * scale,
    height: viewBox.height * scale,
  });
}

// Moves the image by an offset in screen pixels.
export function panView(deltaX, deltaY) {
  const pixelScale = getPixelScale();
  setViewBox({ ...viewBox, x: viewBox.x - deltaX * pixelScale, y: viewBox.y - deltaY * pixelScale });
}

// Returns the number of image pixels per screen pixel.
export const getPixelScale = () => 1 / canvas.getScreenCTM().a;

// Converts an event's client coordinates to image coordinates.
export function toImagePoint({ clientX, clientY }) {
  return new DOMPoint(clientX, clientY).matrixTransform(canvas.getScreenCTM().inverse());
}

const clampOffset = (offset, maxOffset) => Math.max(0, Math.min(offset, maxOffset));

// Displays the requested box, shifted to lie within the image.
function setViewBox({ x, y, width, height }) {
  viewBox = { x: clampOffset(x, imageSize.width - width), y: clampOffset(y, imageSize.height - height), width, height };
  setAttributes(canvas, { viewBox: `${viewBox.x} ${viewBox.y} ${width} ${height}` });
}
