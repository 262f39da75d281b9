// One job, live.

import { download, follow, get, post, repeat } from "./api.js";
import { Conversation } from "./conversation.js";
import { button, clock, duration, el, fill, link, pill, redraw, report, section, size } from "./dom.js";
import { Timeline, legend } from "./timeline.js";

const SHOWN_FILES = 500;

function heading(job) {
  const trace = job.trace_url
    ? Object.assign(link("a.button", job.trace_url, "Open trace"), { target: "_blank" })
    : job.trace_absent.detail;
  const tokens = job.result && job.result.usage.input_tokens + job.result.usage.output_tokens;
  const facts = [
    job.model,
    job.group && `group ${job.group}`,
    clock(job.created),
    job.finished && duration(new Date(job.finished) - new Date(job.created)),
    tokens && `${tokens.toLocaleString()} tokens`,
    job.waiting && `waiting for ${job.waiting.reason}`,
  ];
  return [
    el(
      "div",
      el("h1", job.title),
      el("p.facts", pill(job.status), el("code", job.id), facts.filter(Boolean).map((fact) => el("span", fact))),
    ),
    !job.finished && button("button", "Cancel job", () => post(`jobs/${job.id}/cancel`)),
    trace,
  ];
}

function fileList(jobId, files) {
  const item = ({ path, size: bytes }) => {
    const save = () => download(`jobs/${jobId}/files/${encodeURIComponent(path)}`, path.split("/").pop());
    return el("li", button("button.plain", path, save), el("span.muted", size(bytes)));
  };
  const more = files.length - SHOWN_FILES;
  return [
    ...files.slice(0, SHOWN_FILES).map(item),
    more > 0 && el("li.muted", `and ${more} more: see toolcell files`),
    !files.length && el("li.muted", "None."),
  ];
}

export function showJob(main, id, signal) {
  const [header, files] = [el("header"), el("ul.files.card")];
  const [conversation, timeline] = [new Conversation(id), new Timeline()];
  const aside = el("aside", section("Timeline", el("div.card", timeline.node, legend())), section("Files", files));
  fill(main, header, el("div.columns", section("Conversation", conversation.node), aside));

  let asked = 0;
  async function refresh() {
    const mine = ++asked;
    const job = await get(`jobs/${id}`, signal);
    if (mine === asked) redraw(header, job, heading); // An answer can overtake an earlier one.
    timeline.draw();
    return job.finished;
  }

  async function refreshFiles() {
    redraw(files, (await get(`jobs/${id}/files`, signal)).files, (found) => fileList(id, found));
  }

  function take(events) {
    const atEnd = main.scrollTop > 0 && main.scrollHeight - main.scrollTop - main.clientHeight < 40;
    for (const event of events) {
      conversation.take(event);
      timeline.take(event);
    }
    if (atEnd) main.scrollTop = main.scrollHeight;
    const has = (...types) => events.some((event) => types.includes(event.type));
    if (has("approval", "decision", "tool_result", "step_finished", "finish")) refresh().catch(report);
    if (has("started") || events.some((event) => event.result?.files?.length)) refreshFiles().catch(report);
  }

  refresh().then(
    () => Promise.all([follow(id, take, signal), repeat(refresh, signal)]),
    (error) => signal.aborted || fill(main, el("p.note", error.message)),
  );
}
