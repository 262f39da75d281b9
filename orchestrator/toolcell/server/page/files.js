// A workspace's files, with pictures and text shown in place.
//
// A tool wrote them, so none may become a document of this origin, which holds the token. Text is only ever
// a text node. A picture is a `data:` address in an `img`, where an SVG runs no script and loads nothing.

import { get, request } from "./api.js";
import { button, el, fill, redraw } from "./dom.js";
import { counted, size } from "./format.js";
import { exact } from "./text.js";

const PICTURES = { png: "png", jpg: "jpeg", jpeg: "jpeg", gif: "gif", webp: "webp", svg: "svg+xml" };
const MAX_PICTURE_BYTES = 20e6;
const MAX_TEXT_BYTES = 200_000;
const LISTED_AT_ONCE = 100;
const PICTURES_OPENED = 3;

const pictureType = ({ path }) => new Map(Object.entries(PICTURES)).get(path.split(".").pop().toLowerCase());

async function download(url, name) {
  const bytes = new Blob([await (await request(url)).blob()], { type: "application/octet-stream" });
  const href = URL.createObjectURL(bytes);
  el("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

async function asPicture(url, file) {
  if (file.size > MAX_PICTURE_BYTES) return el("p.muted", "This picture is too large to show. Download it.");
  const reader = new FileReader();
  reader.readAsDataURL(new Blob([await (await request(url)).blob()], { type: `image/${pictureType(file)}` }));
  await new Promise((resolve) => (reader.onloadend = resolve));
  const image = el("img", { src: reader.result, alt: file.path });
  image.onerror = () => image.replaceWith(el("p.muted", "This is not the picture that its name says. Download it."));
  return image;
}

async function asText(url, file) {
  const [reader, pieces] = [(await request(url)).body.getReader(), []];
  for (let piece, read = 0; read < MAX_TEXT_BYTES && !(piece = await reader.read()).done; read += piece.value.length) {
    pieces.push(piece.value);
  }
  reader.cancel();
  const text = await new Blob(pieces).slice(0, MAX_TEXT_BYTES).text();
  if (text.includes("\0")) return el("p.muted", "This is not UTF-8 text or a picture. Download it.");
  const isCut = file.size > MAX_TEXT_BYTES;
  return [el("pre.code", text), isCut && el("p.muted", `The first ${size(MAX_TEXT_BYTES)}. Download it for the rest.`)];
}

export class Files {
  #filter = el("input", { type: "search", placeholder: "Filter by name", ariaLabel: "Filter files", hidden: true });
  #list = el("div");
  #foot = el("p.foot");
  node = el("div.files.card", this.#filter, this.#list, this.#foot);
  #files = [];
  #items = new Map();
  #limit = LISTED_AT_ONCE;
  #picturesOpened = 0;

  constructor(path) {
    this.path = path;
    this.#filter.oninput = () => this.#draw();
  }

  async refresh(signal) {
    this.#files = (await get(this.path, signal)).files;
    this.#filter.hidden = this.#files.length <= 10;
    this.#draw();
    for (const item of this.#list.children) if (item.open) item.load();
  }

  #draw() {
    const wanted = this.#filter.value.toLowerCase();
    const found = this.#files.filter((file) => file.path.toLowerCase().includes(wanted));
    const more = () => ((this.#limit *= 5), this.#draw());
    redraw(this.#list, found.slice(0, this.#limit), (files) => files.map((file) => this.#item(file)));
    redraw(this.#foot, [found.length, this.#limit], ([count, limit]) => [
      !count && el("span.muted", "No files."),
      count > limit && button("button.plain", `Show more of the ${counted(count, "file")}`, more),
    ]);
  }

  #item(file) {
    const key = JSON.stringify(file);
    if (this.#items.has(key)) return this.#items.get(key);
    const url = `${this.path}/${encodeURIComponent(file.path)}`;
    const preview = el("div.preview");
    const item = el(
      "details",
      el("summary", el("span.name", exact(file.path)), el("span.muted", size(file.size))),
      preview,
      button("button.plain", "Download", () => download(url, file.path.split("/").pop())),
    );
    item.load = async () => {
      const show = pictureType(file) ? asPicture : asText;
      fill(preview, await show(url, file).catch((error) => el("p.error", error.message)));
    };
    item.ontoggle = () => item.open && item.load();
    if (pictureType(file) && this.#picturesOpened++ < PICTURES_OPENED) setTimeout(() => (item.open = true));
    this.#items.set(key, item);
    return item;
  }
}
