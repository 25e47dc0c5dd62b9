// The Explain tool: heatmaps of where the functional maps transfer the region under the pointer.

import { showError } from "./actions.js";
import { buildUrl, getJson } from "./api.js";
import { cloneTemplate, getElement } from "./dom.js";

let nextQuery = null; // Pointer events arrive faster than responses, so only the latest one is sent.
let isFetching = false;

// `x` and `y` are fractions of the image's width and height.
export async function showCorrespondences(imageId, x, y) {
  if (Math.min(x, y) < 0 || Math.max(x, y) > 1) return;
  nextQuery = { imageId, point: { x, y } };
  if (isFetching) return;
  isFetching = true;
  try {
    while (nextQuery) {
      const query = nextQuery;
      nextQuery = null;
      const { traces } = await getJson(`/images/${query.imageId}/traces`, query.point);
      renderTraces(traces);
    }
  } catch (error) {
    showError(error);
  } finally {
    isFetching = false;
  }
}

function renderTraces([sourceTrace, ...neighborTraces]) {
  getElement("heatmap").setAttribute("href", sourceTrace?.heatmap ?? "data:,");
  getElement("explanation").textContent = neighborTraces.length
    ? "Point at a region to see where the functional maps transfer it in the most similar images."
    : "This image has no functional maps to other images.";
  const container = getElement("traces");
  while (container.children.length > neighborTraces.length) container.firstElementChild.remove();
  neighborTraces.forEach((trace, index) => {
    const button = container.children[index] ?? container.appendChild(cloneTemplate("trace-template"));
    const [image, heatmap] = button.children;
    image.src = buildUrl(`/images/${trace.id}/preview`, { version: trace.image_key });
    heatmap.src = trace.heatmap;
    button.value = trace.id;
    button.querySelector("bdi").textContent = trace.name;
  });
}
