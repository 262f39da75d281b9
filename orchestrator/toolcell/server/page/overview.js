// What needs a person, and how busy the stack is.

import { get, repeat } from "./api.js";
import { approval } from "./approval.js";
import { asText, duration, el, fill, link, redraw, section } from "./dom.js";

const SHOWN_JOBS = 20;

function table(titles, rows) {
  const row = (tag, cells) => el("tr", cells.map((cell) => el(tag, cell)));
  return el("table", row("th", titles), rows.map((cells) => row("td", cells)));
}

function roleTable(roles) {
  if (!roles.length) return el("p.error", "No role is running. Start a worker and an orchestrator.");
  const row = ({ name, host, busy, slots, sandboxes }) => [name, host ?? "–", `${busy}/${slots}`, sandboxes || "–"];
  return table(["Role", "Host", "Busy", "Warm"], roles.map(row));
}

function queueTable(queues) {
  const row = ({ name, depth, oldest_seconds }) => [name, depth, depth ? duration(oldest_seconds * 1000) : "–"];
  return table(["Queue", "Waiting", "Oldest"], queues.map(row));
}

export function showOverview(main, signal) {
  const [pending, roles, queues] = [el("div.conversation"), el("div.card"), el("div.card")];
  const remark = el("p.empty");
  const cards = new Map();
  fill(
    main,
    el("header", el("h1", "Approvals and workers")),
    el(
      "div.columns",
      section("Waiting for approval", pending, remark),
      el("aside", section("Workers and orchestrators", roles), section("Queues", queues)),
    ),
  );

  function card(job, request) {
    const node = el(
      "article.call.card",
      el("header", el("strong", request.name), link("a", `#/jobs/${job.id}`, job.title)),
      el("dl", el("dt", "arguments"), el("dd", el("pre", asText(request.arguments)))),
      approval(job.id, request, () => (node.inert = true)),
    );
    return node;
  }

  repeat(async () => {
    const [status, waiting] = await Promise.all([
      get("status", signal),
      get(`jobs?status=waiting&limit=${SHOWN_JOBS}`, signal),
    ]);
    redraw(roles, status.roles, roleTable);
    redraw(queues, status.queues, queueTable);
    const jobs = await Promise.all(waiting.jobs.map((job) => get(`jobs/${job.id}`, signal)));
    const open = new Set();
    for (const job of jobs.reverse()) {
      for (const request of job.pending) {
        open.add(request.call_id);
        if (!cards.has(request.call_id)) cards.set(request.call_id, pending.appendChild(card(job, request)));
      }
    }
    // A card keeps its place once decided, so that no other call's button slides under the pointer.
    for (const [id, node] of cards) node.inert = !open.has(id);
    const more = waiting.next && "Older jobs are waiting too. They appear as you decide these.";
    fill(remark, open.size ? more : "No call is waiting for a decision.");
  }, signal);
}
