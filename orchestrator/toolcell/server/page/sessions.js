// The tenant's open sessions, and the files of one.

import { get, may, remove } from "./api.js";
import { button, el, fill, heading, link, pill, redraw, section } from "./dom.js";
import { Files } from "./files.js";
import { keepShowing } from "./live.js";

const wakefulness = ({ awake }) => (awake ? pill("succeeded", "awake") : pill("queued", "asleep"));
const grants = (session) => (session.grants.length ? session.grants.join(", ") : "no grants");

export function showSessions({ node, signal }) {
  const list = el("div.list.card");
  fill(node, el("header", heading("Sessions", ["Those of jobs are not listed. Their cells and files are on the jobs' pages."])), list);
  const row = (session) =>
    link(
      "a.item",
      `#/sessions/${session.id}`,
      wakefulness(session),
      el("code.lines", session.id),
      el("span.facts", grants(session)),
    );
  keepShowing(list, signal, async () => {
    const { sessions } = await get("sessions", signal);
    redraw(list, sessions, () => (sessions.length ? sessions.map(row) : el("p.empty", "No session is open.")));
  });
}

export function showSession({ node, id, signal }) {
  const [header, files] = [el("header"), new Files(`workspaces/${id}/files`)];
  const refresh = button("button", "Refresh files", () => files.refresh(signal));
  const close = button("button", "Close session", async () => {
    if (!confirm("Close this session? Its variables and processes end. Its files stay.")) return;
    await remove(`sessions/${id}`);
    location.hash = "#/sessions";
  });
  fill(node, header, section("Files", files.node));
  keepShowing(node, signal, async () => {
    redraw(header, await get(`sessions/${id}`, signal), (session) =>
      heading(`Session ${id}`, [wakefulness(session), grants(session)], [refresh, may("submit") && close]),
    );
  });
  // Once only, since each listing is a call in the session, and would keep it awake.
  keepShowing(files.node, signal, () => files.refresh(signal).then(() => true));
}
