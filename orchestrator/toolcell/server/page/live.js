// Keeping what is shown current, and saying so when it cannot be.
//
// A browser allows six connections to a server, for all its tabs together. So views ask for what they show
// in short requests, and one tab reads the tenant's stream of changes and tells the others when to ask.

import { caller, request } from "./api.js";
import { el, fill, find, prose } from "./dom.js";

const USUAL_MS = 3000;
const LEAST_MS = 500;
const SLOW_MS = 10_000;

const news = new EventTarget();
const outages = new Map();

export function refreshAll() {
  news.dispatchEvent(new Event("change"));
}

function pause(milliseconds, signal) {
  return new Promise((resolve) => {
    const end = () => (clearTimeout(timer), signal?.removeEventListener("abort", end), resolve());
    const timer = setTimeout(end, signal?.aborted ? 0 : milliseconds);
    signal?.addEventListener("abort", end);
  });
}

function setOutage(source, message) {
  if (message) outages.set(source, message);
  else outages.delete(source);
  const [first] = outages.values();
  const text = first ? `${first} What you see may be out of date. Trying again…` : "";
  if (find("#outage").textContent !== text) fill(find("#outage"), text).hidden = !first;
}

/**
 * Runs `work` now, after each change, and every few seconds, until it returns true or `signal` is aborted.
 * It may return how many milliseconds to wait instead. During an outage it shows a notice and keeps trying.
 * A refusal is final, and rejects the promise.
 */
export async function watch(work, signal, { whileHidden = false } = {}) {
  for (let isFirst = true; !signal?.aborted; isFirst = false) {
    const [woken, started] = [new AbortController(), Date.now()];
    news.addEventListener("change", () => woken.abort(), { signal: woken.signal });
    const outcome = isFirst || whileHidden || !document.hidden ? await attempt(work) : null;
    if (outcome !== true) await pause(outcome || USUAL_MS, woken.signal);
    woken.abort();
    if (outcome === true) break;
    await pause(started + LEAST_MS - Date.now(), signal);
  }
  setOutage(work, null);
}

async function attempt(work) {
  const slow = setTimeout(setOutage, SLOW_MS, work, "The server is slow to answer.");
  let outage = null;
  try {
    return await work();
  } catch (error) {
    if (error.status < 500 && error.status !== 429) throw error;
    if (error instanceof TypeError) reportError(error); // A fault of the page's own.
    if (error.name !== "AbortError") outage = error.message;
  } finally {
    clearTimeout(slow);
    setOutage(work, outage);
  }
}

/** `watch` for a whole view, which a refusal replaces with its reason. */
export function keepShowing(node, signal, work) {
  watch(work, signal).catch((error) => signal.aborted || fill(node, el("p.callout", prose(error.message))));
}

export function listen() {
  document.addEventListener("visibilitychange", refreshAll);
  const tabs = new BroadcastChannel(`changes of ${caller.tenant}`);
  tabs.onmessage = refreshAll;
  // Plain HTTP to another host has no locks, and so no stream. The views still ask every few seconds.
  navigator.locks?.request(tabs.name, async () => {
    for (; ; await pause(USUAL_MS)) {
      try {
        const stream = (await request("changes")).body.pipeThrough(new TextDecoderStream()).getReader();
        for (let piece; !(piece = await stream.read()).done; ) {
          if (!piece.value.includes("data:")) continue;
          tabs.postMessage(null);
          refreshAll();
        }
      } catch {
        refreshAll(); // The views find out what is wrong, and say so.
      }
    }
  });
}
