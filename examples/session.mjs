// A session over HTTP, with nothing but fetch. Start `toolcell serve`, then:
//   URL=http://127.0.0.1:8700 TOKEN=$(cat ~/.toolcell/api/token) node examples/session.mjs

import { createInterface } from "node:readline";
import { Readable } from "node:stream";

async function send(method, path, body) {
  const response = await fetch(`${process.env.URL}/v1${path}`, {
    method,
    headers: { Authorization: `Bearer ${process.env.TOKEN}`, "Content-Type": "application/json" },
    body,
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

const post = async (path, body) => (await send("POST", path, JSON.stringify(body))).json();

/** Runs a cell, shows what it prints while it runs, and returns its result. */
async function runPython(session, code) {
  const response = await send("POST", `/sessions/${session.id}/python/stream`, JSON.stringify({ code }));
  for await (const line of createInterface(Readable.fromWeb(response.body))) {
    if (!line.startsWith("data: ")) continue;
    const event = JSON.parse(line.slice(6));
    if (event.type === "tool_output") process[event.stream].write(event.text);
    if (event.type === "problem") throw new Error(event.detail);
    if (event.type === "tool_result") return event.result;
  }
  throw new Error("The stream ended before the result.");
}

const session = await post("/sessions", { timeout: 60 });
let fork;
try {
  await send("PUT", `/workspaces/${session.id}/files/sales.csv`, "region,units\nnorth,15\nsouth,27\n");
  await runPython(
    session,
    `import csv
total = 0
for row in csv.DictReader(open("sales.csv")):
    print(row["region"], "sold", row["units"])
    total += int(row["units"])`,
  );

  const counted = await post(`/sessions/${session.id}/shell`, { command: ["wc", "-l", "sales.csv"] });
  console.log(counted.output.stdout.trim());

  fork = await post(`/sessions/${session.id}/fork`);
  const changed = await post(`/sessions/${fork.id}/python`, { code: "total -= 42; total" });
  const kept = await post(`/sessions/${session.id}/python`, { code: "total" });
  if (kept.lost) console.warn(kept.lost.message);
  console.log(`The fork has ${changed.output.stdout.trim()}, and the session has ${kept.output.stdout.trim()}.`);
} finally {
  for (const each of [session, fork]) if (each) await send("DELETE", `/sessions/${each.id}`);
}
