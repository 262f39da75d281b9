// Talking to the server. The token travels in a header and never in a cookie, so a request that another
// site makes the browser send carries no authority.

import { report } from "./dom.js";

const POLL_MS = 2000;

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function signOut() {
  sessionStorage.removeItem("token");
  location.reload();
}

async function request(path, { body, ...options } = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.token}`, "Content-Type": "application/json" };
  const response = await fetch(`v1/${path}`, { ...options, headers, body: JSON.stringify(body) });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: response.statusText }));
  throw new Refusal(response.status, detail);
}

// A 64-bit id among a call's arguments must be shown as it is, and not as the nearest double.
function parse(text) {
  const exact = (value) => typeof value !== "number" || Math.abs(value) <= Number.MAX_SAFE_INTEGER;
  return JSON.parse(text, (_, value, context) => (exact(value) || !context ? value : JSON.rawJSON(context.source)));
}

export async function get(path, signal) {
  return parse(await (await request(path, { signal })).text());
}

export function post(path, body) {
  return request(path, { method: "POST", body });
}

export async function download(path, name) {
  // Whatever the file holds, it is bytes to save. As a page it would share this origin, and the token.
  const bytes = new Blob([await (await request(path)).blob()], { type: "application/octet-stream" });
  const href = URL.createObjectURL(bytes);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** Runs `work` again and again, until it returns true or the signal is aborted. */
export async function repeat(work, signal) {
  while (!signal?.aborted) {
    try {
      if (await work()) return;
    } catch (error) {
      if (error.status === 401) return signOut();
      report(error instanceof TypeError ? new Error("The server does not answer. Trying again…") : error);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

/** Hands over a job's events in batches until it has finished, resuming after a broken connection. */
export function follow(jobId, take, signal) {
  let after = "0-0";
  return repeat(async () => {
    const response = await request(`jobs/${jobId}/events?after=${after}`, { signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let partial = "";
    for (let chunk; !(chunk = await reader.read()).done; ) {
      const lines = chunk.value.split("\n");
      lines[0] = partial + lines[0];
      partial = lines.pop();
      const events = lines.filter((line) => line.startsWith("data: {")).map((line) => parse(line.slice(6)));
      if (!events.length) continue;
      after = events.at(-1).id;
      take(events);
      if (events.at(-1).type === "finish") return true;
    }
  }, signal);
}
