// An entry of a job's timeline as a card. The server has worked out its state and its text.

import { get } from "./api.js";
import { button, el, fill, link, pill, prose, redraw, report } from "./dom.js";
import { counted } from "./format.js";
import { Request } from "./requests.js";
import { exact } from "./text.js";

const LONG = { lines: 14, characters: 1000 };

function picture({ media_type, data }) {
  const src = `data:${media_type};base64,${data.replaceAll("-", "+").replaceAll("_", "/")}`;
  return el("img", { src, alt: "A picture" });
}

/** One piece of text. It keeps its box as the text grows, and a reader at the end of prints stays there. */
class Part {
  label = el("dt");
  box = el("pre");
  more = el("div");
  node = el("div", this.label, el("dd", this.box, this.more));

  show(part, showAll) {
    const { kind, label, text, cut, is_string } = part;
    if (this.part?.text === text && this.part.label === label && this.part.cut === cut) return;
    this.part = part;
    const { box } = this;
    const follows = kind === "prints" && box.scrollHeight - box.scrollTop - box.clientHeight < 24;
    const lines = text.trimEnd().split("\n").length;
    const isLong = kind === "argument" && (lines > LONG.lines || text.length > LONG.characters);
    const extent = lines > LONG.lines ? counted(lines, "line") : counted(text.length, "character");
    this.node.className = `part ${kind}`;
    box.className = !is_string ? "" : text.includes("\n") ? "code" : "quoted";
    fill(this.label, exact(label), isLong && el("small", extent));
    fill(box, kind === "argument" ? exact(text) : text);
    fill(this.more, cut > 0 && button("button.plain", `Show the ${counted(cut, "character")} left out`, showAll));
    if (follows) queueMicrotask(() => (box.scrollTop = box.scrollHeight)); // By then a new card is in the page.
  }
}

export class Card {
  #parts = [];
  #status = el("span.status");
  #list = el("dl");
  #pictures = el("div.pictures");
  #links = el("p.links");
  #isWhole = false;
  children = el("div.nested");
  handle; // What takes the focus.

  constructor(jobId, entry) {
    this.path = `jobs/${jobId}/timeline/${encodeURIComponent(entry.id)}`;
    this.request = new Request(jobId, () => this.reread());
    const body = [this.#list, this.#pictures, this.#links, this.children, this.request.node];
    if (entry.kind === "call") {
      const title = el("summary", el("strong", exact(entry.name)), this.#status);
      this.node = el("details.card.call", { open: !entry.parent_id }, title, body);
      this.handle = title;
    } else {
      this.node = this.handle = el(`div.${entry.kind}`, { tabIndex: -1 }, body, this.#status);
    }
  }

  async reread() {
    const wasOpen = this.entry.is_open;
    const entry = await get(this.path);
    // It ended while this request was under way. The stale answer must not reopen it.
    if (entry.is_open && wasOpen && !this.entry.is_open) return;
    this.show(entry);
    this.#isWhole = !entry.is_open;
  }

  show(entry) {
    if (this.#isWhole && !entry.is_open) return;
    this.#isWhole = false; // A sub-agent's approved call opens again if it then needs an answer.
    if (entry.state.startsWith("needs_") && entry.state !== this.entry?.state) this.reveal();
    this.entry = entry;
    const { state, label, waiting, kind, job_id, parent_id, image_count, images } = entry;
    const isQuiet = kind !== "call" && state === "succeeded";
    const name = kind === "step" ? `model ${label}` : label;
    redraw(this.#status, [isQuiet, state, name, waiting], () =>
      isQuiet ? [] : [waiting && el("span.reason", prose(`waiting for ${waiting}`)), pill(state, name)],
    );
    redraw(this.#links, !parent_id && job_id, (id) => id && link("a", `#/jobs/${id}`, "Open the sub-agent's job"));
    if (entry.parts) this.#showParts(entry.parts);
    if (images.length) fill(this.#pictures, images.map(picture));
    else if (image_count && !this.#pictures.firstChild) this.#loadPicturesWhenSeen(image_count);
    this.request.show(entry);
  }

  /** Opens it, and the cards that it is inside. */
  reveal() {
    queueMicrotask(() => {
      for (let node = this.node; node; node = node.parentElement.closest("details")) node.open = true;
    });
  }

  #showParts(parts) {
    for (const extra of this.#parts.splice(parts.length)) extra.node.remove();
    parts.forEach((part, index) => {
      if (!this.#parts[index]) this.#list.append((this.#parts[index] = new Part()).node);
      this.#parts[index].show(part, () => this.reread());
    });
  }

  #loadPicturesWhenSeen(count) {
    fill(this.#pictures, button("button.plain", `Show ${counted(count, "picture")}`, () => this.reread()));
    const observer = new IntersectionObserver(
      (changes) => {
        if (!changes.some((change) => change.isIntersecting)) return;
        observer.disconnect();
        this.reread().catch(report);
      },
      { rootMargin: "1000px" },
    );
    observer.observe(this.#pictures);
  }
}
