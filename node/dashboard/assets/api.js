// How the page reaches its node. It only reads.

const PREFIX = "/api/v1";
const TOKEN = "token";
const TIMEOUT_MS = 30_000; // Well above the node's long poll.

/** A request that failed. `kind` is "locked" (no token), "refused", "stopped" or "failed". */
export class RequestError extends Error {
  constructor(kind, message = kind) {
    super(message);
    this.kind = kind;
  }
}

let token = null;

/** Move a token from the address bar into this tab's own storage. */
export function takeToken() {
  const given = new URLSearchParams(location.hash.slice(1)).get(TOKEN);
  if (given !== null) {
    history.replaceState(null, "", "/");
    token = given;
  }
  try {
    if (given !== null) sessionStorage.setItem(TOKEN, given);
    token = sessionStorage.getItem(TOKEN);
  } catch {
    // Storage is switched off, so the token lasts until the page is reloaded.
  }
}

export async function get(path, signal) {
  if (!token) throw new RequestError("locked");
  if (/[^!-~]/.test(token)) throw new RequestError("refused"); // No header could hold it.
  let response, text;
  try {
    response = await fetch(PREFIX + path, {
      headers: { Authorization: `Bearer ${token}` },
      cache: "no-store",
      signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]),
    });
    text = await response.text();
  } catch {
    signal.throwIfAborted();
    throw new RequestError("stopped");
  }
  if (response.status === 401) throw new RequestError("refused");
  if (response.ok) return JSON.parse(text);
  const isJson = response.headers.get("content-type")?.startsWith("application/json");
  const vague = `The node answered with status ${response.status}. See its log.`;
  throw new RequestError("failed", isJson ? JSON.parse(text).error : vague);
}
