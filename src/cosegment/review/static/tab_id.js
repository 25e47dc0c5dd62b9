// The ID with which the undo history attributes edits to this tab.

// A reload keeps the ID, but a duplicated tab, which copies sessionStorage, must get its own.
// The ID is therefore stored only while the page is not displayed.
export const tabId = sessionStorage.tabId ?? crypto.randomUUID();

sessionStorage.removeItem("tabId");
addEventListener("pageshow", () => sessionStorage.removeItem("tabId"));
addEventListener("pagehide", () => (sessionStorage.tabId = tabId));
