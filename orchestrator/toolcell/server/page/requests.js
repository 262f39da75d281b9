// The foot of a call's card: what it asks of a person, and afterwards what became of that.

import { may, post } from "./api.js";
import { button, el, fill } from "./dom.js";
import { clock } from "./format.js";
import { refreshAll } from "./live.js";
import { exact } from "./text.js";

// Buttons ignore clicks for a moment after any card changes, in case one has just moved under the pointer.
const UNARMED_MS = 700;
let arming;

function disarm() {
  const setAll = (disabled) => {
    for (const node of document.querySelectorAll(".request button")) node.ariaDisabled = disabled ? "true" : null;
  };
  queueMicrotask(() => setAll(true)); // By then a new card is in the page.
  clearTimeout(arming);
  arming = setTimeout(setAll, UNARMED_MS, false);
}

export class Request {
  node = el("div.request", { hidden: true, tabIndex: -1 });
  #shown;
  #lost; // What this person sent, if someone else was first.

  /** `reread` fetches the entry anew and shows it. */
  constructor(jobId, reread) {
    this.jobId = jobId;
    this.reread = reread;
  }

  show(entry) {
    const isAsking = entry.state === "needs_approval" || entry.state === "needs_answer";
    const shown = JSON.stringify([isAsking ? entry.state : entry.decision ?? entry.state, this.#lost]);
    if (shown === this.#shown || !(isAsking || entry.approval || this.#shown)) return;
    const [wasAsking, hadFocus] = [this.node.classList.contains("asking"), this.node.contains(document.activeElement)];
    this.#shown = shown;
    // It keeps its height, so that no other call's button slides under the pointer.
    if (wasAsking && !isAsking && this.node.closest(".inbox")) this.node.style.minHeight = `${this.node.offsetHeight}px`;
    this.node.className = `request ${isAsking ? "asking" : entry.decision?.approved ? "succeeded" : entry.state}`;
    this.node.hidden = false;
    if (!isAsking) fill(this.node, this.#verdict(entry));
    else fill(this.node, entry.state === "needs_approval" ? this.#approval(entry) : this.#answer(entry));
    if (hadFocus) this.node.focus({ preventScroll: true });
    if (isAsking || wasAsking) disarm();
  }

  #approval({ id, approval: { reason, powers, deadline } }) {
    const why = el("input", { placeholder: "Reason for a denial (optional)", ariaLabel: "Reason", maxLength: 2000 });
    const chips = powers.map((power) => el(power === "destructive" ? "li.danger" : "li", exact(power)));
    const controls = [
      this.#button("button.primary", "Approve", "approval", `${id}/approve`),
      this.#button("button", "Deny", "denial", `${id}/deny`, () => ({ reason: why.value || null })),
      why,
    ];
    why.onkeydown = ({ key, isComposing }) => void (key === "Enter" && !isComposing && controls[1].click());
    return [
      el("p", reason, deadline && ` Unless someone decides by ${clock(deadline * 1000, "medium")}, it is denied.`),
      el("ul.chips", chips.length ? chips : el("li", "no permissions")),
      may("approve") ? el("div.actions", controls) : el("p.muted", "Your token may not approve or deny."),
    ];
  }

  #answer({ id }) {
    const text = el("textarea", { rows: 2, ariaLabel: "Answer", placeholder: "What the model gets as the result" });
    const isJson = el("input", { type: "checkbox" });
    const output = () => {
      if (!isJson.checked) return { output: text.value };
      try {
        JSON.parse(text.value);
      } catch (error) {
        throw new Error(`The answer is not JSON. ${error.message}.`);
      }
      return `{"output": ${text.value}}`; // As it was typed, since parsing would round a large number.
    };
    const controls = [
      this.#button("button.primary", "Send answer", "answer", `${id}/answer`, output),
      this.#button("button", "Send as error", "answer", `${id}/answer`, () => ({ error: text.value || "It failed." })),
      el("label.check", isJson, "JSON"),
    ];
    text.onkeydown = ({ key, ctrlKey, metaKey }) => void (key === "Enter" && (ctrlKey || metaKey) && controls[0].click());
    return [
      el("p", "This tool is the caller's own, and the job waits for its result."),
      may("submit") ? [text, el("div.actions", controls)] : el("p.muted", "Your token may not answer."),
    ];
  }

  #button(selector, label, noun, path, body = () => undefined) {
    const node = button(selector, label, async () => {
      if (node.ariaDisabled) return;
      const sent = body();
      disarm();
      try {
        await post(`jobs/${this.jobId}/calls/${path}`, sent);
      } catch (error) {
        if (error.status !== 400 && error.status !== 409) throw error;
        await this.reread();
        if (this.node.contains(node)) throw error; // The call still waits, so the refusal had another reason.
        this.#lost = noun;
      }
      await this.reread();
      refreshAll();
    });
    return node;
  }

  #verdict({ approval, decision, state }) {
    const done = decision ? `${decision.approved ? "approved" : "denied"} by ${decision.by}` : null;
    const otherwise = { cancelled: "cancelled before anyone decided", denied: "denied, as nobody decided in time" };
    const ended = approval ? "ended before anyone decided" : state === "unknown" ? "ended with no answer" : "answered";
    const what = done ?? otherwise[state] ?? ended;
    const sentence = this.#lost ? `Already ${what}.` : `${what[0].toUpperCase()}${what.slice(1)}.`;
    return el(
      "p.verdict",
      { role: "status" },
      el("strong", sentence),
      decision?.reason && ` ${decision.reason}`,
      this.#lost && el("span.error", ` Your ${this.#lost} did not count.`),
    );
  }
}
