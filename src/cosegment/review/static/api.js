// HTTP client of the review server. Every URL includes the access token.

const token = new URLSearchParams(location.search).get("token");

// Omits query parameters that are null or undefined.
export function buildUrl(path, query = {}) {
  const parameters = Object.entries({ ...query, token }).filter(([, value]) => value != null);
  return `${path}?${new URLSearchParams(parameters)}`;
}

export function getJson(path, query) {
  return fetchJson(buildUrl(path, query));
}

export function postJson(path, query = {}, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return fetchJson(buildUrl(path, query), { method: "POST", headers, body: JSON.stringify(body) });
}

// Throws an Error whose message is suitable for the user if the request fails.
async function fetchJson(url, options) {
  const response = await fetch(url, options).catch(() => {
    const consequence = options?.method === "POST" ? ", so this was not saved" : "";
    throw new Error(`The server is not responding${consequence}. Restart \`cosegment review\` and open its new URL.`);
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
