// A call that waits for a person: what it would do, what it may touch, and the buttons.

import { post } from "./api.js";
import { button, el } from "./dom.js";

function describe({ network, filesystem, secrets, scopes, destructive }) {
  return [
    destructive && el("li.danger", "destructive"),
    network === true && el("li", "network: any public host"),
    ...(Array.isArray(network) ? network.map((host) => el("li", `network: ${host}`)) : []),
    filesystem && el("li", filesystem === "read" ? "reads files" : "reads and writes files"),
    ...secrets.map((name) => el("li", `secret: ${name}`)),
    ...scopes.map((name) => el("li", `scope: ${name}`)),
  ].filter(Boolean);
}

export function approval(jobId, request, decided = () => {}) {
  const reason = el("input");
  Object.assign(reason, { placeholder: "Reason for a denial (optional)", ariaLabel: "Reason", maxLength: 2000 });
  const decide = (verdict, body) => () =>
    post(`jobs/${jobId}/calls/${request.call_id}/${verdict}`, body()).then(decided);
  const permissions = describe(request.permissions);
  return el(
    "div.approval",
    el("p", request.reason),
    el("ul.chips", permissions.length ? permissions : el("li", "no permissions")),
    el(
      "div.actions",
      button("button.primary", "Approve", decide("approve", () => undefined)),
      button("button", "Deny", decide("deny", () => ({ reason: reason.value || null }))),
      reason,
    ),
  );
}
