// Groups of jobs: how far each has come, what failed, and what it cost.

import { get, may, post, remove, request } from "./api.js";
import { button, el, fill, heading, link, place, redraw } from "./dom.js";
import { clock, cost, counted, dollars, tokens } from "./format.js";
import { keepShowing, refreshAll } from "./live.js";

export const groupPath = (name) => `groups/${encodeURIComponent(name)}`;
export const total = (counts) => Object.values(counts).reduce((sum, count) => sum + count, 0);
const finished = (counts) => counts.succeeded + counts.failed + counts.cancelled;
const share = (counts) => `${finished(counts).toLocaleString()} of ${counted(total(counts), "job")} finished`;

export function progress(counts) {
  const segment = (status) => {
    const node = el(`i.${status}`, { title: `${counts[status]} ${status}` });
    node.style.flexGrow = counts[status];
    return counts[status] > 0 && node;
  };
  const order = ["succeeded", "failed", "cancelled", "waiting", "running", "queued"];
  return el("span.progress", { role: "img", ariaLabel: share(counts) }, order.map(segment));
}

function failures({ name, counts }) {
  const href = place("#/jobs", { group: name, status: "failed" });
  return counts.failed > 0 && link("a.error", href, `${counts.failed.toLocaleString()} failed`);
}

function actions({ name, counts, budget }) {
  const path = groupPath(name);
  async function retry() {
    const { retried, skipped } = await post(`${path}/retry`);
    const reasons = Object.values(skipped);
    refreshAll();
    if (reasons.length) throw new Error(`Retried ${retried}, and skipped ${reasons.length}. ${reasons[0]}`);
  }
  async function setBudget() {
    const answer = prompt("The group's budget in US dollars. Leave it empty for none.", budget.max_cost ?? "")?.trim();
    if (answer === undefined) return;
    if (!/^(\d*\.?\d+)?$/.test(answer)) throw new Error("A budget is a number of dollars, such as 2.50.");
    if (answer && !Number(answer)) throw new Error("A budget must be more than 0. Leave it empty for none.");
    await request(`${path}/budget`, { method: "PUT", body: { ...budget, max_cost: answer ? Number(answer) : null } });
    refreshAll();
  }
  async function erase() {
    if (!confirm(`Delete this group's ${counted(total(counts), "job")}, with their files? That cannot be undone.`)) return;
    await remove(path);
    location.hash = "#/groups";
  }
  return [
    counts.failed > 0 && button("button", "Retry failures", retry),
    button("button", "Set budget", setBudget),
    button("button.danger", "Delete group", erase),
  ];
}

export function groupHeading(group) {
  const { name, counts, usage, budget, created } = group;
  const limits = [budget.max_cost && dollars(budget.max_cost), budget.max_tokens && counted(budget.max_tokens, "token")];
  const limit = limits.some(Boolean) && `budget ${limits.filter(Boolean).join(" or ")}`;
  const facts = [share(counts), failures(group), tokens(usage), cost(usage), limit, clock(created)];
  return heading(name, facts, may("submit", "approve") ? actions(group) : []);
}

function row({ name, counts, usage, created }) {
  const facts = [share(counts), tokens(usage), cost(usage)].filter(Boolean).map((fact) => el("span", fact));
  return el(
    "div.item.group",
    link("a.title", place("#/jobs", { group: name }), name),
    el("span.lines", progress(counts), el("span.facts", facts, failures({ name, counts }))),
    el("time.muted", clock(created)),
  );
}

export function showGroups({ node, parameters: { before }, signal }) {
  const [list, footer] = [el("div.list.card"), el("footer")];
  fill(node, el("header", heading("Groups")), list, footer);
  keepShowing(list, signal, async () => {
    const { groups, next } = await get(place("groups", { before }), signal);
    const none = el("p.empty", "No groups yet. Jobs that are submitted with the same group appear here together.");
    redraw(list, groups, () => (groups.length ? groups.map(row) : none));
    redraw(footer, next, () => [
      before && link("a.button", "#/groups", "Newest"),
      next && link("a.button", place("#/groups", { before: next }), "Older"),
    ]);
  });
}
