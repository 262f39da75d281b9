// What needs a person, and whether the stack can do its work.

import { get } from "./api.js";
import { el, fill, heading, link, prose, redraw, section, table } from "./dom.js";
import { Card } from "./entries.js";
import { counted, duration } from "./format.js";
import { keepShowing } from "./live.js";

const MAX_OPEN_CARDS = 200;

function roleTable(roles) {
  if (!roles.length) return el("p.empty", "None is running.");
  const row = ({ name, host, queues, busy, slots, sandboxes }) => [
    [name, el("small", host)],
    el("small", queues.join(", ")),
    slots ? `${busy}/${slots}` : "paused",
    sandboxes || "–",
  ];
  return table(["Role", "Queues", "Busy", "Warm"], roles.map(row));
}

function queueTable(queues) {
  const row = ({ name, depth, oldest_seconds }) => [name, depth, depth ? duration(oldest_seconds * 1000) : "–"];
  return table(["Queue", "Waiting", "Oldest"], queues.map(row));
}

function showDeleted(card) {
  card.show({ ...card.entry, state: "cancelled", label: "deleted", is_open: false, parts: [] });
}

export function showOverview({ node, signal }) {
  const [warnings, inbox, remark] = [el("div"), el("div.conversation.inbox"), el("p.muted.aside-note")];
  const [roles, queues] = [el("div.card"), el("div.card")];
  const aside = el("aside", section("Workers and orchestrators", roles), section("Queues", queues));
  const columns = el("div.columns", section("Waiting for you", inbox, remark), aside);
  fill(node, el("header", heading("Overview")), warnings, columns);

  keepShowing(aside, signal, async () => {
    const status = await get("status", signal);
    redraw(warnings, status.warnings, (all) => all.map((warning) => el("p.callout.waiting", prose(warning))));
    redraw(roles, status.roles, roleTable);
    redraw(queues, status.queues, queueTable);
  });

  // Cards are only ever added at the end, and each stays in its place once it is decided.
  const cards = new Map();
  keepShowing(inbox, signal, async () => {
    const { jobs, total } = await get("inbox", signal);
    const stale = new Set([...cards.values()].filter((card) => card.entry.is_open));
    let room = MAX_OPEN_CARDS - stale.size;
    for (const { job, calls } of jobs.reverse()) {
      for (const call of calls) {
        // A new job with a deleted job's key has the same ids, though it may ask for something else.
        if (cards.has(call.id) && cards.get(call.id).created !== job.created) {
          showDeleted(cards.get(call.id));
          stale.delete(cards.get(call.id));
          cards.delete(call.id);
        }
        if (!cards.has(call.id) && room-- > 0) {
          const card = Object.assign(new Card(job.id, call), { created: job.created });
          cards.set(call.id, card);
          inbox.append(el("article", link("a.title", `#/jobs/${job.id}`, job.title), card.node));
          card.show(call);
        }
        if (cards.get(call.id)?.entry.state === call.state) stale.delete(cards.get(call.id));
        else if (cards.has(call.id)) stale.add(cards.get(call.id));
      }
    }
    const more = (total > jobs.length || room < 0) && `Waiting: ${counted(total, "job")}. More appear as you decide these.`;
    fill(remark, total ? more : "Nothing is waiting for a decision or an answer.");
    // A card that is no longer listed may have been decided elsewhere, or only pushed off by newer jobs.
    for (const card of stale) {
      await card.reread().catch((error) => {
        if (error.status !== 404) throw error;
        showDeleted(card);
      });
    }
  });
}
