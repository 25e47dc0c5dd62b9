// The dialog that names the classes that `--objects` has discovered.

import { enqueueAction, showMessage } from "./actions.js";
import { buildUrl, getJson, postJson } from "./api.js";
import { cloneTemplate, getElement, pluralize } from "./dom.js";
import { state } from "./state.js";
import { refreshState } from "./sync.js";

const dialog = getElement("class-dialog");
let runId = null; // The run whose classes the dialog lists.

function createExampleImage({ id, version }) {
  return Object.assign(new Image(), { alt: "", src: buildUrl(`/images/${id}/overlay`, { version }) });
}

function createClassRow({ id, name, default_name: defaultName, color, image_count: imageCount, examples }) {
  const row = cloneTemplate("class-template");
  row.querySelector("div").append(...examples.map(createExampleImage));
  const input = row.querySelector("input");
  Object.assign(input, { name: id, placeholder: defaultName, defaultValue: name === defaultName ? "" : name });
  input.style.borderLeftColor = color;
  row.querySelector("span").textContent = pluralize(imageCount, "image");
  return row;
}

async function openDialog() {
  const { run, classes } = await getJson("/classes");
  runId = run;
  getElement("class-list").replaceChildren(...classes.map(createClassRow));
  getElement("class-error").textContent = "";
  dialog.showModal();
}

async function saveClassNames(namesById) {
  try {
    await postJson("/classes", { run: runId }, namesById);
  } catch (error) {
    // The dialog covers the message bar, and closing it would discard the input.
    getElement("class-error").textContent = error.message;
    return;
  }
  dialog.close();
  await refreshState();
  showMessage("The names are saved.");
}

getElement("name-classes").onclick = () => enqueueAction(openDialog);
getElement("class-cancel").onclick = () => dialog.close();
getElement("class-form").onsubmit = (event) => {
  event.preventDefault();
  // Sending an unedited name would overwrite one that another tab has saved since the dialog opened.
  const editedInputs = [...event.target.querySelectorAll("input")].filter((input) => input.value !== input.defaultValue);
  enqueueAction(() => saveClassNames(Object.fromEntries(editedInputs.map(({ name, value }) => [name, value]))));
};
state.addEventListener("change", () => (getElement("name-classes").hidden = !state.has_discovered_classes));
