// Talking to the server. The token travels in a header and never in a cookie, so a request that another
// site makes the browser send carries no authority.

const REVOKED = "Your token is no longer accepted. It may have been revoked.";

/** Who has signed in: `tenant`, `name` and `scopes`. */
export const caller = {};

export const may = (...scopes) => scopes.every((scope) => caller.scopes.includes(scope));

/** With no `status`, no answer came. */
class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

function noAnswer(error) {
  throw error.name === "AbortError" ? error : new Failure("The server does not answer.");
}

export function signOut(reason = "") {
  sessionStorage.removeItem("token");
  sessionStorage.refusal = reason;
  location.reload();
}

/** `body` is a form, JSON text, or a value to send as JSON. */
export async function request(path, { body, key, ...options } = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.token}`, ...(key && { "Idempotency-Key": key }) };
  if (!options.method) headers.Prefer = "fail-fast";
  if (!(body instanceof FormData)) headers["Content-Type"] = "application/json";
  if (body?.constructor === Object) body = JSON.stringify(body);
  const response = await fetch(`v1/${path}`, { ...options, headers, body }).catch(noAnswer);
  if (response.ok) return response;
  if (response.status === 401 && caller.tenant) signOut(REVOKED);
  const { detail } = await response.json().catch(() => ({}));
  throw new Failure(detail ?? `The server answered ${response.status} ${response.statusText}.`, response.status);
}

export async function get(path, signal) {
  return (await request(path, { signal })).json().catch(noAnswer);
}

export async function post(path, body, key) {
  const text = await (await request(path, { method: "POST", body, key })).text();
  return text && JSON.parse(text);
}

export function remove(path) {
  return request(path, { method: "DELETE" });
}
