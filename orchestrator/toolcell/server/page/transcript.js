// A job's entries, drawn twice: as cards, and as the rows of its timeline.

import { button, el, redraw } from "./dom.js";
import { Card } from "./entries.js";
import { Row, legend } from "./timeline.js";

const DRAWN_AT_ONCE = 200;

function insert(container, node, position) {
  node.position = position;
  let next = null;
  for (let each = container.lastChild; each?.position > position; each = each.previousSibling) next = each;
  container.insertBefore(node, next);
}

export class Transcript {
  cards = el("div.conversation");
  #rows = el("div.timeline");
  #legend = el("p.legend");
  timeline = el("div.card", this.#rows, this.#legend);
  #earlier = el("p.earlier");
  #undrawn = new Map();
  #drawn = new Map();
  #open = new Set();
  #phaseKinds = new Set();

  constructor(jobId) {
    this.jobId = jobId;
    insert(this.cards, this.#earlier, 0.5); // Just after the prompt.
  }

  /** `entries` are those that have ended since the last time, and all that are open. */
  update(entries, startMs, nowMs) {
    Object.assign(this, { startMs, nowMs });
    const stale = this.#open;
    this.#open = new Set(entries.filter((entry) => entry.is_open).map((entry) => entry.id));
    for (const entry of entries) {
      stale.delete(entry.id);
      this.#undrawn.set(entry.id, entry);
    }
    for (const id of stale) this.#erase(id); // A step that was queued, in a job that ended first.
    entries.sort((one, other) => one.position - other.position);
    entries.forEach(({ id, is_open, position }, index) => {
      if (is_open || !position || this.#drawn.has(id) || index >= entries.length - DRAWN_AT_ONCE) this.#draw(id);
    });
    this.#rows.style.setProperty("--total", Math.max(nowMs - startMs, 1));
    this.#drawRest();
  }

  goToRequest() {
    const id = [...this.#open].find((id) => this.#drawn.get(id).card.entry.state.startsWith("needs_"));
    if (id) this.#goTo(id);
  }

  #goTo(id) {
    const { card } = this.#drawn.get(id);
    card.reveal();
    queueMicrotask(() => {
      card.node.scrollIntoView({ block: "start" });
      card.handle.focus({ preventScroll: true });
    });
  }

  #draw(id) {
    const entry = this.#undrawn.get(id);
    if (!this.#undrawn.delete(id)) return;
    if (!this.#drawn.has(id)) {
      this.#draw(entry.parent_id);
      const card = new Card(this.jobId, entry);
      const row = (entry.kind === "step" || entry.kind === "call") && new Row(entry, () => this.#goTo(id));
      const parent = this.#drawn.get(entry.parent_id);
      insert(parent?.card.children ?? this.cards, card.node, entry.position);
      if (row) insert(parent?.row.children ?? this.#rows, row.node, entry.position);
      this.#drawn.set(id, { card, row });
    }
    const { card, row } = this.#drawn.get(id);
    card.show(entry);
    if (row) row.show(entry, this.startMs, this.nowMs);
    for (const phase of entry.phases) this.#phaseKinds.add(phase.failed ? "failed" : phase.kind);
  }

  #erase(id) {
    const { card, row } = this.#drawn.get(id);
    card.node.remove();
    row.node.remove();
    this.#drawn.delete(id);
  }

  #drawRest() {
    const drawEarlier = () => {
      const earlier = [...this.#undrawn.values()].sort((one, other) => one.position - other.position);
      for (const { id } of earlier.slice(-DRAWN_AT_ONCE)) this.#draw(id);
      this.#drawRest();
    };
    const label = (count) => `Show earlier steps and calls (${count.toLocaleString()})`;
    redraw(this.#earlier, this.#undrawn.size, (count) => count > 0 && button("button", label(count), drawEarlier));
    redraw(this.#legend, [...this.#phaseKinds], legend);
  }
}
