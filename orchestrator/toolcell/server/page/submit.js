// The form that submits a job.

import { get, may, post } from "./api.js";
import { el, fill, heading, link } from "./dom.js";
import { watch } from "./live.js";

const words = (text) => text.split(/\s+/).filter(Boolean);
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

function field(label, control, hint) {
  return el("label.field", el("span", label), control, hint && el("small", hint));
}

const input = (name, properties = {}) => el("input", { name, ...properties });

function upload(path, name, files, fields = []) {
  const body = new FormData();
  for (const file of files) body.append(name, file);
  for (const [key, value] of fields) body.append(key, value);
  return post(path, body).then(({ id }) => id);
}

async function describeJob(fields, after) {
  const allow = words(fields.allow.value);
  const toolsets = words(fields.toolsets.value);
  for (const file of fields.tools.files) {
    toolsets.push(await upload("toolsets", "file", [file], allow.map((grant) => ["allow", grant])));
  }
  const forCode = allow.filter((grant) => /^(network|packages)\b/.test(grant));
  const number = ({ value }) => (value ? Number(value) : undefined);
  return {
    prompt: fields.prompt.value,
    model: fields.model.value.trim() || undefined,
    instructions: fields.instructions.value || undefined,
    toolsets,
    code_tools: fields.code.checked ? { packages: words(fields.packages.value), allow: forCode } : undefined,
    workspace: fields.files.files.length ? await upload("workspaces", "files", fields.files.files) : undefined,
    group: fields.group.value.trim() || undefined,
    max_steps: number(fields.steps),
    max_cost: number(fields.budget),
    after,
  };
}

export function showForm({ node, parameters: { after, group }, signal }) {
  const [problem, submit] = [el("p.error", { role: "alert" }), el("button.primary", "Submit job")];
  const tools = input("tools", { type: "file", multiple: true, disabled: !may("approve") });
  const form = el(
    "form.card.job-form",
    field("Prompt", el("textarea", { name: "prompt", rows: 5, required: true })),
    el(
      "div.pair",
      field("Model", input("model", { placeholder: "provider:model", spellcheck: false })),
      field("Files", input("files", { type: "file", multiple: true })),
    ),
    el("label.check", input("code", { type: "checkbox" }), "Let the model run Python and shell commands in a sandbox"),
    el(
      "details",
      el("summary", "Tools, instructions and limits"),
      field("Instructions", el("textarea", { name: "instructions", rows: 2 })),
      el(
        "div.pair",
        field("Tool files", tools, "A .py file, or an archive of a folder."),
        field("Toolset ids", input("toolsets"), "Of tools that are already loaded."),
        field("Packages", input("packages", { placeholder: "pandas matplotlib" }), "For the model's code."),
        field("Grants", input("allow", { placeholder: "network:example.com" }), "For the code and the tool files."),
        field("Group", input("group", { value: group ?? "" })),
        el(
          "div.pair",
          field("Most steps", input("steps", { type: "number", min: 1, placeholder: 20 })),
          field("Budget, $", input("budget", { type: "number", min: 0, step: "any" })),
        ),
      ),
    ),
    problem,
    el("div.actions", submit),
  );
  const earlier = link("a", `#/jobs/${after}`, after);
  const continued = after && el("span", "It gets the messages and files of ", earlier, ", but not its tools.");
  fill(node, el("header", heading(after ? "Continue a job" : "New job", [continued])), form);
  form.elements.prompt.focus();

  // Sending the same form again, as after a broken connection, gives the same job.
  let pending;
  form.oninput = () => (pending = null);
  form.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (submit.ariaBusy) return;
    fill(problem);
    fill(submit, "Submitting…").ariaBusy = "true";
    try {
      const { body, key } = (pending ??= { body: await describeJob(form.elements, after), key: newKey() });
      const job = await post("jobs", body, key);
      if (!signal.aborted) location.hash = `#/jobs/${job.id}`;
    } catch (error) {
      fill(problem, error.message);
    }
    fill(submit, "Submit job").ariaBusy = null;
  };

  watch(async () => {
    const { model } = await get(after ? `jobs/${encodeURIComponent(after)}` : "status", signal);
    form.elements.model.value ||= model ?? "";
    return true;
  }, signal).catch((error) => fill(problem, error.message));
}
