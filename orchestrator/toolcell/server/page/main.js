// Signing in, and choosing the view that the address names.

import { caller, get, may, signOut } from "./api.js";
import { el, fill, find } from "./dom.js";
import { showGroups } from "./groups.js";
import { showJob } from "./job.js";
import { showJobs } from "./jobs.js";
import { listen, watch } from "./live.js";
import { showOverview } from "./overview.js";
import { showSession, showSessions } from "./sessions.js";
import { showForm } from "./submit.js";

const VIEWS = [
  [/^#\/jobs\/([\w.-]+)$/, showJob],
  [/^#\/jobs$/, showJobs],
  [/^#\/groups$/, showGroups],
  [/^#\/sessions\/([\w.-]+)$/, showSession],
  [/^#\/sessions$/, showSessions],
  [/^#\/new$/, showForm],
  [/^(#\/?)?$/, showOverview],
  [/^/, ({ node }) => fill(node, el("p.callout", "There is no such page."))],
];

const COUNTED_JOBS = 10;

let shown = new AbortController();

function route(event) {
  shown.abort();
  shown = new AbortController();
  const [path, query] = location.hash.split(/\?(.*)/s);
  const [pattern, show] = VIEWS.find(([pattern]) => pattern.test(path));
  const node = el("div.view");
  fill(find("main"), node);
  find("#problem").hidden = true;
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash.split("/")[1] === (path.split("/")[1] ?? "") ? "page" : null;
  }
  if (event) find("main").focus({ preventScroll: true });
  scrollTo(0, 0);
  const parameters = Object.fromEntries(new URLSearchParams(query));
  show({ node, id: path.match(pattern)[1], parameters, signal: shown.signal });
}

async function countWaiting() {
  const { jobs, total } = await get(`inbox?limit=${COUNTED_JOBS}`);
  const uncounted = Math.max(0, total - COUNTED_JOBS); // Each of these has at least one.
  const calls = jobs.reduce((sum, job) => sum + job.calls.length, uncounted);
  const waiting = uncounted ? `${calls}+` : calls;
  Object.assign(fill(find("#waiting"), waiting), { hidden: !waiting, title: "Calls that wait for a person" });
  document.title = waiting ? `(${waiting}) toolcell` : "toolcell";
}

function askForToken(refusal) {
  sessionStorage.clear();
  fill(find("#refusal"), refusal);
  find("#sign-in").hidden = false;
  find("#token").select();
}

async function enter() {
  let found;
  try {
    await watch(async () => Boolean((found = await get("me"))));
  } catch (error) {
    return askForToken(error.status === 401 ? "That token is not known here." : error.message);
  }
  if (!found.scopes.includes("read")) return askForToken("That token may only submit. The page needs one that may read.");
  if (caller.tenant) return; // The form was sent twice.
  Object.assign(caller, found);
  fill(find("#caller"), caller.name ? `${caller.name} · ${caller.tenant}` : caller.tenant);
  find("nav a[href='#/new']").hidden = !may("submit");
  find("#sign-in").remove();
  find("#app").hidden = false;
  addEventListener("hashchange", route);
  route();
  listen();
  watch(countWaiting, null, { whileHidden: true }).catch(() => {}); // The view itself shows any refusal.
}

find("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  const token = find("#token").value.trim();
  if (/[^!-~]/.test(token)) {
    return askForToken("That has a character that no token has, such as a curly quote or a space. Paste the token alone.");
  }
  sessionStorage.token = token;
  enter();
};
find("#sign-out").onclick = () => signOut();

addEventListener("keydown", (event) => {
  if (event.key !== "/" || !caller.tenant || event.target.closest("input, textarea")) return;
  event.preventDefault();
  if (!find("#search")) {
    history.pushState(null, "", "#/jobs");
    route();
  }
  find("#search").select();
});

if (sessionStorage.token) enter();
else askForToken(sessionStorage.refusal);
