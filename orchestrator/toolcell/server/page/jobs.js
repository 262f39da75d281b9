// The list of jobs, of the tenant or of one group. Its filters are all in the address.

import { get } from "./api.js";
import { el, fill, heading, link, pill, place, prose, redraw } from "./dom.js";
import { clock, cost, counted, duration, tokens } from "./format.js";
import { groupHeading, groupPath, progress, total } from "./groups.js";
import { keepShowing } from "./live.js";

const STATUSES = ["waiting", "queued", "running", "succeeded", "failed", "cancelled"];

export function statusPill({ status, stalled }) {
  return stalled ? pill("waiting", "stalled") : pill(status);
}

function row(job, showsGroup) {
  const took = job.finished && duration(new Date(job.finished) - new Date(job.created));
  const figures = [cost(job.usage) ?? tokens(job.usage), took].map((figure) => el("span.figure", figure));
  return link(
    "a.item",
    `#/jobs/${job.id}`,
    statusPill(job),
    el(
      "span.lines",
      el("span.title", job.title),
      job.cause && el("span.error", job.cause.slice(0, 300)),
      job.waiting && el("span.reason", prose(`waiting for ${job.waiting}`)),
    ),
    el("span.facts", showsGroup && job.group && el("span", job.group), figures),
    el("time.muted", clock(job.created)),
  );
}

function tabs(counts, filters) {
  const tab = (status, label, count) => {
    const href = place("#/jobs", { ...filters, status });
    const ariaCurrent = (filters.status ?? "") === status ? "true" : null;
    return el("a", { href, ariaCurrent }, label, " ", el("span.muted", count.toLocaleString()));
  };
  return [tab("", "all", total(counts)), STATUSES.map((status) => tab(status, status, counts[status]))];
}

function foot({ searched, searched_back_to, next }, filters, before) {
  const reach = next ? `back to ${clock(searched_back_to)}` : "to the oldest";
  return [
    filters.q && el("span.muted", `Searched ${counted(searched, before ? "more job" : "job")}, ${reach}.`),
    before && link("a.button", place("#/jobs", filters), "Newest"),
    next && link("a.button", place("#/jobs", { ...filters, before: next }), filters.q ? "Search older" : "Older"),
  ];
}

export function showJobs({ node, parameters: { before, q, status, group }, signal }) {
  const filters = { group, status, q };
  const [header, summary, statuses] = [el("header"), el("div"), el("div.tabs")];
  const [list, footer] = [el("div.list.card"), el("footer")];
  const words = el("input", { id: "search", type: "search", value: q ?? "", ariaLabel: "Search", maxLength: 200 });
  words.placeholder = "Search titles, groups, models and ids";
  const search = el("form", { role: "search" }, words);
  search.onsubmit = (event) => {
    event.preventDefault();
    location.hash = place("#/jobs", { ...filters, q: words.value.trim() });
  };
  fill(node, fill(header, heading(group ?? "Jobs")), summary, el("div.filters", statuses, search), list, footer);
  if (before) fill(footer, link("a.button", place("#/jobs", filters), "Newest")); // In case that job has expired.

  keepShowing(list, signal, async () => {
    const found = await get(place("search", { ...filters, before }), signal);
    const none = el("p.empty", q || status || group ? "No job here fits." : "No jobs yet.");
    redraw(statuses, found.counts, (counts) => tabs(counts, filters));
    redraw(list, found.jobs, (jobs) => (jobs.length ? jobs.map((job) => row(job, !group)) : none));
    redraw(footer, [found.searched, found.next], () => foot(found, filters, before));
  });
  if (!group) return;
  keepShowing(summary, signal, async () => {
    const found = await get(groupPath(group), signal);
    redraw(header, found, groupHeading);
    redraw(summary, found.counts, progress);
  });
}
