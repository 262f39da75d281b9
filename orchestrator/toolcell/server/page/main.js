// Signing in, the list of jobs, and choosing what to show beside it.

import { get, repeat, signOut } from "./api.js";
import { clock, el, fill, link, pill, redraw, report } from "./dom.js";
import { showJob } from "./job.js";
import { showOverview } from "./overview.js";

const find = (selector) => document.querySelector(selector);
const openJobId = () => location.hash.match(/^#\/jobs\/([\w-]+)$/)?.[1];

let view = new AbortController();
let before = null;

function jobItem(job) {
  const item = link(
    job.id === openJobId() ? "a.current" : "a",
    `#/jobs/${job.id}`,
    el("span.title", job.title),
    pill(job.status),
    el("span.muted", clock(job.created)),
  );
  return el("li", item);
}

function listQuery() {
  const status = find("#filter").value;
  return [status && `status=${status}`, before && `before=${before}`].filter(Boolean).join("&");
}

async function listJobs() {
  const asked = listQuery();
  const { jobs, next } = await get(`jobs?${asked}`);
  if (asked !== listQuery()) return;
  redraw(find("#jobs"), [jobs, openJobId()], () => (jobs.length ? jobs.map(jobItem) : el("li.empty", "No jobs.")));
  find("#newest").hidden = !before;
  Object.assign(find("#older"), { hidden: !next, onclick: () => turnTo(next) });
}

function turnTo(page) {
  before = page;
  listJobs().catch(report);
}

function route() {
  view.abort();
  view = new AbortController();
  find("#overview").classList.toggle("current", !openJobId());
  if (openJobId()) showJob(find("main"), openJobId(), view.signal);
  else showOverview(find("main"), view.signal);
  turnTo(before);
}

function askForToken(refusal) {
  fill(find("#refusal"), refusal);
  find("#sign-in").hidden = false;
  find("#token").select();
}

async function enter() {
  try {
    fill(find("#tenant"), (await get("status")).tenant);
  } catch (error) {
    return askForToken(error.status === 401 ? "That token is not known here." : error.message);
  }
  find("#sign-in").remove();
  find("#app").hidden = false;
  addEventListener("hashchange", route);
  route();
  repeat(listJobs);
}

find("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = find("#token").value.trim();
  enter();
};
find("#sign-out").onclick = signOut;
find("#filter").onchange = find("#newest").onclick = () => turnTo(null);

if (sessionStorage.token) enter();
else askForToken();
