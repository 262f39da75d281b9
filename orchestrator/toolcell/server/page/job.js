// One job, live.

import { get, may, post, remove, request } from "./api.js";
import { button, el, fill, heading, link, place, prose, redraw, section } from "./dom.js";
import { Files } from "./files.js";
import { clock, cost, duration, tokens } from "./format.js";
import { statusPill } from "./jobs.js";
import { keepShowing, refreshAll, watch } from "./live.js";
import { Transcript } from "./transcript.js";

const RUNNING_MS = 500;

function jobHeading([job, trace]) {
  const parent = job.ancestor_ids?.at(-1);
  const facts = [
    statusPill(job),
    el("code", job.id),
    job.model,
    parent && link("a", `#/jobs/${parent}`, "sub-agent of another job"),
    job.group && link("a", place("#/jobs", { group: job.group }), `group ${job.group}`),
    job.key && `key ${job.key}`,
    clock(job.created),
    job.finished && duration(new Date(job.finished) - new Date(job.created)),
    tokens(job.usage),
    cost(job.usage),
  ];
  const cancel = () => post(`jobs/${job.id}/cancel`).then(refreshAll);
  const retry = () => post(`jobs/${job.id}/retry`).then(refreshAll);
  async function erase() {
    if (!confirm("Delete this job with its messages and files? That cannot be undone.")) return;
    const { kept_by } = await (await remove(`jobs/${job.id}`)).json();
    if (kept_by.length) alert(`Jobs that continued it still hold its conversation: ${kept_by.join(", ")}.`);
    location.hash = place("#/jobs", { group: job.group });
  }
  const isManaged = job.finished && !parent && may("submit", "approve");
  const actions = [
    isManaged && job.status !== "succeeded" && button("button", "Retry", retry),
    !job.finished && may("submit") && button("button", "Cancel job", cancel),
    job.finished && !parent && may("submit") && link("a.button", place("#/new", { after: job.id }), "Continue"),
    trace.url && el("a.button", { href: trace.url, target: "_blank" }, "Open trace"),
    isManaged && button("button.danger", "Delete job", erase),
  ];
  return heading(job.title, facts, actions);
}

function callout({ cause, waiting, stalled, status }, goToRequest) {
  if (cause) return el("div.callout.failed", el("strong", "This job failed"), el("pre", cause));
  if (!stalled && status !== "waiting") return null;
  const action = !stalled && button("button.plain", "Go to it", goToRequest);
  return el("div.callout.waiting", el("span", prose(`Waiting for ${waiting}. `)), action);
}

/** Runs `change`, and keeps the end of `node` in view if the reader was there. */
function keepingEnd(node, change) {
  const below = () => node.getBoundingClientRect().bottom - innerHeight;
  const follows = scrollY > 0 && below() < 40 && below() > -innerHeight / 2;
  change();
  if (follows && below() > -24) scrollBy(0, below() + 24);
}

export function showJob({ node, id, signal }) {
  const [header, notice, noTrace] = [el("header"), el("div"), el("p.muted.aside-note")];
  const [transcript, files] = [new Transcript(id), new Files(`jobs/${id}/files`)];
  const aside = el("aside", section("Timeline", transcript.timeline, noTrace), section("Files", files.node));
  const columns = el("div.columns", { hidden: true }, section("Conversation", transcript.cards), aside);
  fill(node, header, notice, columns);

  let [after, job, trace, filesAreStale, looks] = ["0-0", null, {}, true, 0];

  async function refresh() {
    const entries = new Map();
    let page = { next: after };
    do {
      page = await get(`jobs/${id}/timeline?after=${page.next}`, signal);
      for (const entry of page.entries) entries.set(entry.id, entry);
    } while (page.more);
    // The job was deleted, and a new one with the same key has taken its id.
    if (job && job.created !== page.job.created) return location.reload();
    ({ next: after, job } = page);
    const nowMs = job.finished ? Date.parse(job.finished) : page.now_ms;
    columns.hidden = false;
    keepingEnd(transcript.cards, () => {
      redraw(header, [job, trace], jobHeading);
      const { cause, waiting, stalled, status } = job;
      redraw(notice, { cause, waiting, stalled, status }, (facts) => callout(facts, () => transcript.goToRequest()));
      transcript.update([...entries.values()], Date.parse(job.created), nowMs);
    });
    filesAreStale ||= [...entries.values()].some((entry) => entry.kind === "call" && !entry.is_open);
    return job.finished || job.status === "waiting" ? null : RUNNING_MS;
  }

  async function refreshFiles() {
    if (!filesAreStale) return RUNNING_MS;
    filesAreStale = false;
    await files.refresh(signal).catch((error) => ((filesAreStale = true), Promise.reject(error)));
  }

  async function findTrace() {
    const { trace_url: url, trace_absent: absent } = await get(`jobs/${id}`, signal);
    trace = { url };
    fill(noTrace, absent && prose(`No trace to open. ${absent.detail}`));
    if (job) redraw(header, [job, trace], jobHeading);
    return absent?.reason !== "not_exported" || (job?.finished && ++looks > 10);
  }

  async function showMetadata() {
    const text = await (await request(`jobs/${id}/metadata`, { signal })).text();
    if (text !== "{}") aside.append(section("Metadata", el("pre.card.metadata", text)));
    return true;
  }

  keepShowing(node, signal, refresh);
  keepShowing(files.node, signal, refreshFiles);
  for (const work of [findTrace, showMetadata]) watch(work, signal).catch(() => {}); // `refresh` shows any refusal.
}
