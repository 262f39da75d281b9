// Where a job's time went: a row for each model step and each call, and a bar for each thing that it did.

import { duration, el, fill } from "./dom.js";

const timeOf = (event) => parseInt(event.id);
const milliseconds = (nanoseconds) => JSON.stringify(nanoseconds) / 1e6;

export class Timeline {
  node = el("div.timeline");
  #rows = new Map();
  #start;
  #end;

  take(event) {
    const time = timeOf(event);
    const key = event.call_id ?? `step ${event.step}`;
    this.#start ??= time;
    switch (event.type) {
      case "step":
        return this.#open(key, "model", "model", time);
      case "step_retry":
        return this.#close(key, time, "failed");
      case "step_finished":
        return this.#close(key, time);
      case "tool_call":
        return this.#open(key, event.name, "running", time);
      case "approval":
        return this.#open(key, event.name, "waiting", time);
      case "decision":
        return this.#open(key, event.name, "running", time);
      case "tool_retry":
        this.#settle(key, event, time, "failed");
        return this.#open(key, event.name, "running", time);
      case "tool_result":
        return this.#settle(key, event, time, event.result.error ? "failed" : "succeeded");
      case "finish":
        this.#end = time;
    }
  }

  #open(key, label, tone, start) {
    this.#close(key, start);
    if (!this.#rows.has(key)) this.#rows.set(key, { label, bars: [] });
    this.#rows.get(key).bars.push({ tone, start });
  }

  #close(key, end, tone) {
    const bar = this.#rows.get(key)?.bars.at(-1);
    if (bar && bar.end === undefined) Object.assign(bar, { end, tone: tone ?? bar.tone });
    return bar;
  }

  // Once an attempt has ended, its span tells how much of the bar was spent in the queue.
  #settle(key, event, time, tone) {
    const bar = this.#close(key, time, tone);
    const attempt = event.spans.find((span) => span.name === "attempt");
    if (!bar || !attempt) return;
    const start = Math.min(Math.max(milliseconds(attempt.start_ns), bar.start), time);
    this.#rows.get(key).bars.push({ ...bar, start });
    Object.assign(bar, { end: start, tone: "queued" });
  }

  draw() {
    const now = this.#end ?? Date.now();
    const share = (span) => `${(100 * Math.max(span, 0)) / Math.max(now - this.#start, 1)}%`;
    const bar = ({ tone, start, end = now }) => {
      const node = el(`i.${tone}`);
      node.title = `${tone}, ${duration(end - start)}`;
      Object.assign(node.style, { left: share(start - this.#start), width: share(end - start) });
      return node;
    };
    const row = ({ label, bars }) =>
      el(
        "div",
        el(bars[0].tone === "model" ? "span.muted" : "span", label),
        el("span.track", bars.map(bar)),
        el("span.muted", duration((bars.at(-1).end ?? now) - bars[0].start)),
      );
    fill(this.node, [...this.#rows.values()].map(row));
  }
}

export function legend() {
  const tones = { model: "model", queued: "queue", waiting: "approval", succeeded: "attempt", failed: "failed" };
  return el("p.legend", Object.entries(tones).map(([tone, label]) => el(`span.${tone}`, label)));
}
