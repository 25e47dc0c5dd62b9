// The export dialog, which writes an export, displays its path and offers it as a download.

import { enqueueAction } from "./actions.js";
import { buildUrl, postJson } from "./api.js";
import { getElement } from "./dom.js";
import { state } from "./state.js";
import { refreshState } from "./sync.js";

const dialog = getElement("export-dialog");
let offeredFormat = null; // The format of the download link, if it is displayed.

function showStatus(text, format = null) {
  offeredFormat = format;
  getElement("export-status").textContent = text;
  getElement("download").hidden = !format;
  if (format) getElement("download").href = buildUrl(`/export/${format}`);
}

// An edit, a propagation or another command can invalidate or delete an export while the dialog is open.
function withdrawOutdatedDownload() {
  if (!offeredFormat || state.downloads.includes(offeredFormat)) return;
  showStatus(`The ${offeredFormat} export is out of date. Export again.`);
}

function writeExport(format) {
  showStatus(`Writing ${format}…`);
  enqueueAction(async () => {
    const { path } = await postJson(`/export/${format}`).catch((error) => {
      dialog.close(); // The dialog would cover the error message.
      throw error;
    });
    await refreshState();
    if (!dialog.open) dialog.showModal();
    showStatus(`Wrote ${path}`, format);
    withdrawOutdatedDownload();
  });
}

state.addEventListener("change", withdrawOutdatedDownload);
getElement("export").onclick = () => {
  showStatus("");
  dialog.showModal();
};
getElement("export-close").onclick = () => dialog.close();
for (const button of getElement("formats").children) button.onclick = () => writeExport(button.value);
