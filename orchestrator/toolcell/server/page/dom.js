// Building the page. Strings only ever become text nodes, and the server's policy forbids any other way.

import { visible } from "./text.js";

const FOCUSABLE = "a, button, input, summary";

export const find = (selector) => document.querySelector(selector);

/** `el("p.muted", {title: "properties"}, "text", node)`. Children that are null, undefined or false are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  return fill(node, ...children);
}

export function fill(node, ...children) {
  const present = children.flat(2).filter((child) => child != null && child !== false);
  node.replaceChildren(...present.map((child) => (child instanceof Node ? child : visible(String(child)))));
  return node;
}

const drawn = new WeakMap();

/** Draws only if the data has changed, and leaves the focus on the control that had it. */
export function redraw(node, data, draw) {
  const key = JSON.stringify(data);
  if (drawn.get(node) === key) return;
  drawn.set(node, key);
  const focused = node.contains(document.activeElement) && document.activeElement;
  const identity = (control) => control.href ?? control.textContent;
  fill(node, draw(data));
  if (!focused) return;
  const same = [...node.querySelectorAll(FOCUSABLE)].find((control) => identity(control) === identity(focused));
  same?.focus({ preventScroll: true });
}

export function link(selector, href, ...children) {
  return el(selector, { href }, ...children);
}

/** A place in the page, such as `#/jobs?status=failed`. Empty parameters are left out. */
export function place(path, parameters = {}) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return query ? `${path}?${query}` : path;
}

/** Its action runs once at a time. The second click of a double click does nothing, wherever it lands. */
export function button(selector, label, action) {
  const node = el(selector, { type: "button" }, label);
  node.onclick = async (event) => {
    if (event.detail > 1 || node.ariaBusy) return;
    node.ariaBusy = "true";
    find("#problem").hidden = true;
    try {
      await action();
    } catch (error) {
      report(error);
    }
    node.ariaBusy = null;
  };
  return node;
}

/** One of the server's sentences, in which commands are between backticks. */
export function prose(text) {
  return text.split("`").map((piece, index) => (index % 2 ? el("code", piece) : piece));
}

export function section(title, ...children) {
  return el("section", el("h2", title), ...children);
}

export function heading(title, facts = [], actions = []) {
  const known = facts.filter(Boolean).map((fact) => (fact instanceof Node ? fact : el("span", fact)));
  return [el("div", el("h1", title), known.length > 0 && el("p.facts", known)), el("div.actions", actions)];
}

export function pill(tone, label = tone) {
  return el(`span.pill.${tone}`, label);
}

export function table(titles, rows) {
  const row = (tag, cells) => el("tr", cells.map((cell) => el(tag, cell)));
  return el("table", el("thead", row("th", titles)), el("tbody", rows.map((cells) => row("td", cells))));
}

/** Tells of an action that failed, until that is dismissed or the person goes elsewhere. */
export function report(error) {
  if (error.name === "AbortError") return;
  const problem = find("#problem");
  fill(problem, el("span", error.message), button("button.plain", "Dismiss", () => (problem.hidden = true)));
  problem.hidden = false;
}
