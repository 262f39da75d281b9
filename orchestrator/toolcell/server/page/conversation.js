// A job's events as a conversation, drawn as they arrive.

import { approval } from "./approval.js";
import { asText, button, duration, el, fill, pill, visible } from "./dom.js";

const SHOWN_CHARACTERS = 20_000;

function clipped(selector, text) {
  const node = el(selector, text.slice(0, SHOWN_CHARACTERS));
  if (text.length > SHOWN_CHARACTERS) {
    const label = `Show all ${text.length.toLocaleString()} characters`;
    node.append(button("button.plain", label, async () => fill(node, text)));
  }
  return node;
}

function picture({ media_type, data }) {
  const src = `data:${media_type};base64,${data.replaceAll("-", "+").replaceAll("_", "/")}`;
  return Object.assign(el("img"), { src, alt: "A picture from the tool" });
}

class Call {
  constructor(event) {
    this.state = el("span", pill("running"));
    this.rows = el("dl");
    this.node = el("article.call.card", el("header", el("strong", event.name), this.state), this.rows);
    this.row("arguments", el("pre", asText(event.arguments))); // Never clipped: a person may have to judge them.
  }

  row(label, content) {
    this.rows.append(el("dt", label), el("dd", content));
    this.printing = null;
    return content;
  }

  print(stream, text) {
    if (this.printing?.stream !== stream) this.printing = { node: this.row(stream, el("pre.prints")), stream };
    this.printing.node.append(visible(text));
    this.printed = true;
  }

  ask(question) {
    this.question = this.node.appendChild(question);
    this.become("waiting", "needs approval");
  }

  become(tone, label) {
    if (tone !== "waiting") this.question?.remove();
    fill(this.state, pill(tone, label));
  }

  finish(result) {
    for (const stream of this.printed ? [] : ["stdout", "stderr"]) {
      if (result[stream]) this.print(stream, result[stream]);
    }
    if (result.dropped_bytes) this.row("cut", el("span.muted", `${result.dropped_bytes} bytes of prints`));
    if (result.error) this.row("error", clipped("pre.error", result.error.message));
    else this.row("result", clipped("pre", asText(result.output)));
    for (const image of result.images) this.row("picture", picture(image));
    if (result.lost) this.row("lost", clipped("pre.error", result.lost.message));
    for (const notice of result.notices ?? []) this.row("notice", clipped("pre", notice));
    const files = result.files.map(({ path, change }) => el("li", `${path} ${change}`));
    if (files.length) this.row("files", el("ul.chips", files));
    this.become(result.error ? "failed" : "succeeded", result.error?.kind.replaceAll("_", " ") ?? "done");
    this.finished = true;
  }
}

export class Conversation {
  node = el("div.conversation");
  #calls = new Map();
  #step = {}; // What the model has written in its latest step.

  constructor(jobId) {
    this.jobId = jobId;
  }

  take(event) {
    const call = this.#calls.get(event.call_id);
    switch (event.type) {
      case "started":
        return this.node.append(clipped("p.prompt", event.prompt));
      case "text":
      case "thinking":
        this.#step[event.type] ??= this.node.appendChild(el(`p.${event.type}`));
        return this.#step[event.type].append(visible(event.text));
      case "step_restarted":
        for (const node of Object.values(this.#step)) node.remove();
        return (this.#step = {});
      case "step_retry":
        return this.#note(`The model will be asked again in ${duration(event.delay_seconds * 1000)}. ${event.error}`);
      case "step_finished":
        if (event.text) fill(this.#step.text ?? this.node.appendChild(el("p.text")), event.text);
        if (event.correction) this.#note(`This reply was not accepted. ${event.correction}`);
        return (this.#step = {});
      case "tool_call":
        this.#calls.set(event.call_id, new Call(event));
        return this.node.append(this.#calls.get(event.call_id).node);
      case "tool_output":
        return call?.print(event.stream, event.text);
      case "tool_retry":
        return call?.row(`attempt ${event.attempt}`, clipped("pre.error", event.error.message));
      case "approval":
        return call?.ask(approval(this.jobId, event));
      case "decision":
        call?.row(event.approved ? "approved" : "denied", el("span", `by ${event.by}`));
        return call?.become("running");
      case "tool_result":
        return call?.finish(event.result);
      case "finish":
        return this.#finish(event.result);
    }
  }

  #finish({ finish_reason, error, output }) {
    for (const call of this.#calls.values()) if (!call.finished) call.become("cancelled");
    if (output != null) this.node.append(clipped("pre.output.card", asText(output)));
    if (finish_reason !== "stop") this.#note(`Ended: ${finish_reason.replaceAll("_", " ")}. ${error ?? ""}`);
  }

  #note(text) {
    this.node.append(el("p.note", text));
  }
}
