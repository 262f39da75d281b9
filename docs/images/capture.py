"""Takes the docs' screenshots from a real stack: `python -m docs.images.capture`.

It needs what the tests need: Docker, redis-server, Jaeger and Chromium. The models are stand-ins.
"""

import tempfile
from contextlib import closing
from pathlib import Path

from playwright.sync_api import expect

from tests.support.browser import chromium, sign_in
from tests.support.jaeger import running_jaeger
from tests.support.providers import ProviderServer, Say, http_error
from tests.support.server import Server
from tests.support.stack import Stack, eventually
from toolcell import Agent, ScriptedModel

HERE = Path(__file__).parent
TOKEN = "token-for-screenshots"
ORDERS = "order,item,paid\n1041,kettle,24.90\n1042,lamp,59.00\n1042,lamp,59.00\n"

TOOLS = '''
import csv
import time
from collections import Counter
from pathlib import Path

from toolcell import Permissions, ToolContext, ToolFailure, tool

@tool(retries=2, permissions=Permissions(filesystem=True))
def find_duplicates(ctx: ToolContext, path: str) -> dict:
    """Find orders that were charged twice."""
    time.sleep(0.3)
    if ctx.attempt == 1:
        raise ToolFailure("busy", "The payments database is busy.", retryable=True)
    rows = list(csv.DictReader(Path(path).read_text().splitlines()))
    print(f"Read {len(rows)} charges.")
    (order, paid), _ = Counter((row["order"], row["paid"]) for row in rows).most_common(1)[0]
    Path("duplicates.csv").write_text(f"order,paid\\n{order},{paid}\\n")
    return {"order": int(order), "paid": paid}

@tool(permissions=Permissions(destructive=True, scopes=["payments"]))
def refund(order: int, amount: float) -> str:
    """Refund a charge."""
    time.sleep(0.3)
    return f"Refunded {amount:.2f} on order {order}."
'''

SCRIPT = ScriptedModel(
    ["I will look for repeated charges first.", ("find_duplicates", {"path": "orders.csv"})],
    [
        "Order {{result.order}} was charged twice, so I will refund one of the charges.",
        ("refund", {"order": "{{result.order}}", "amount": "{{result.paid}}"}),
    ],
    "{{result}} The details are in duplicates.csv.",
    delay=0.8,
)


def submit_jobs(stack: Stack):
    (stack.folder / "tools.py").write_text(TOOLS)
    client = stack.client()
    tools = client.load(stack.folder / "tools.py", allow=["scope:payments"])
    agent = Agent(SCRIPT, tools=[tools], name="support")
    return client.submit(
        agent, "A customer says they paid twice. Please put it right.", files={"orders.csv": ORDERS}
    )


def submit_group(stack: Stack, provider: ProviderServer) -> None:
    client, refusal = stack.client(), http_error(400, "The document could not be read.")
    provider.expect(*(refusal if number in (2, 6) else Say("59.00") for number in range(8)))
    for number in range(8):
        prompt = f"Find the total of invoice {1041 + number}"
        client.submit(Agent("anthropic:claude-sonnet-4-6"), prompt, group="invoices").result()


def main() -> None:
    with (
        running_jaeger() as jaeger,
        ProviderServer() as provider,
        tempfile.TemporaryDirectory() as folder,
        chromium() as browser,
    ):
        env = jaeger.env | provider.env | {"TOOLCELL_LEASE_SECONDS": "2"}
        with closing(Stack(Path(folder), env)) as stack, Server(stack, {"default": TOKEN}) as server:
            page = browser.new_page(viewport={"width": 1200, "height": 800})
            sign_in(page, server.url, TOKEN)
            job = submit_jobs(stack)
            page.goto(f"{server.url}/#/jobs/{job.id}")
            expect(page.get_by_role("button", name="Approve")).to_be_enabled(timeout=60_000)
            page.locator(".files").get_by_text("duplicates.csv").wait_for()
            page.get_by_role("link", name="Open trace").wait_for()
            page.screenshot(path=HERE / "page.png")

            page.get_by_role("button", name="Approve").click()
            eventually(lambda: any(event.type == "text" and event.step == 3 for event in job.history()))
            stack.orchestrators[0].kill()
            stack.start_role("orchestrator")
            job.result()

            submit_group(stack, provider)
            page.set_viewport_size({"width": 1200, "height": 620})
            page.emulate_media(color_scheme="dark")
            page.goto(f"{server.url}/#/jobs?group=invoices")
            page.get_by_text("8 of 8 jobs finished").wait_for()
            page.locator(".item").first.wait_for()
            page.mouse.move(0, 0)
            page.screenshot(path=HERE / "group.png")
            page.emulate_media(color_scheme="light")

            jaeger.trace(job.trace_id)
            page.set_viewport_size({"width": 1200, "height": 1040})
            page.goto(f"{jaeger.url}/trace/{job.trace_id}")
            page.get_by_text("approval wait").first.wait_for()
            page.mouse.move(295, 260)  # The grip of the names' column.
            page.mouse.down()
            page.mouse.move(420, 250, steps=5)  # So that no name is cut.
            page.mouse.up()
            page.mouse.move(0, 0)
            below_menus = {"x": 0, "y": 234, "width": 1200, "height": 800}
            page.screenshot(path=HERE / "jaeger.png", clip=below_menus)
            print(stack.cli("trace", job.id, env={"COLUMNS": "100"}).stdout)


if __name__ == "__main__":
    main()
