// Where a job's time went: a row for each step and each call, and a bar for each of its phases.

import { button, el, fill } from "./dom.js";
import { duration } from "./format.js";

const PHASES = {
  model: "model",
  attempt: "tool",
  agent: "sub-agent",
  queued: "queue",
  held: "held",
  backoff: "backoff",
  approval: "approval",
  answer: "answer",
  failed: "failed",
};

export class Row {
  #track = el("span.track");
  #time = el("span.muted");
  children = el("div.inner");

  constructor(entry, goToCard) {
    const cells = [el("span.name", entry.name), this.#track, this.#time];
    const row = button(entry.kind === "step" ? "button.row.of-model" : "button.row.of-call", cells, goToCard);
    this.node = el("div", row, this.children);
    row.tabIndex = -1; // The cards themselves are in the order of tabs.
  }

  /** Bars are placed by the style sheet, against `--total`, so the passing of time redraws none of them. */
  show({ phases }, startMs, nowMs) {
    const bar = ({ kind, failed, start_ms, end_ms }) => {
      const title = `${PHASES[kind]}${failed ? ", failed" : ""}: ${duration((end_ms ?? nowMs) - start_ms)}`;
      const node = el(`i.${failed ? "failed" : kind}`, { title });
      node.style.setProperty("--from", start_ms - startMs);
      if (end_ms) node.style.setProperty("--to", end_ms - startMs);
      return node;
    };
    fill(this.#track, phases.map(bar));
    fill(this.#time, phases.length ? duration((phases.at(-1).end_ms ?? nowMs) - phases[0].start_ms) : "–");
  }
}

export function legend(kinds) {
  return Object.keys(PHASES)
    .filter((kind) => kinds.includes(kind))
    .map((kind) => el(`span.${kind}`, PHASES[kind]));
}
