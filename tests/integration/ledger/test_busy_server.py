"""The HTTP server under load: many streams, tenants at their limits, and large JSON."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx2
import pytest

from tests.support.ledger import BUNDLE, commit_answer, make_call
from tests.support.stack import eventually
from toolcell import AsyncClient
from toolcell.server import large_json
from toolcell.server.app import create_app
from toolcell.server.tokens import Tokens
from toolcell_proto.calls import CallResult
from toolcell_proto.tools import ToolsetSpec
from toolcell_runtime.ledger.script import key
from toolcell_runtime.settings import Ceiling, Settings

JOB = {"prompt": "Go.", "model": {"steps": [["Done."]]}}
TOOLSET = "a" * 20
TENANTS = ("acme", "other", "spent")


@pytest.fixture
def serve(ledger, redis_server, tmp_path):
    """Gives a function that sends a tenant's request to a server in this process."""
    call = make_call("any")
    ledger.client("acme").store_bundle(BUNDLE, b"code")
    ledger.client("acme").save_toolset(TOOLSET, ToolsetSpec(source=call.toolset, tools=(call.tool,)))

    @asynccontextmanager
    async def serve():
        tokens = Tokens({tenant: f"{tenant}-token-for-tests" for tenant in TENANTS})
        async with (
            AsyncClient(settings=Settings(redis_url=redis_server.url, home=tmp_path)) as client,
            httpx2.AsyncClient(transport=httpx2.ASGITransport(create_app(client, tokens))) as http,
            asyncio.timeout(60),
        ):
            yield lambda method, tenant, path, **options: http.request(
                method,
                f"http://127.0.0.1/v1{path}",
                headers={
                    "Authorization": f"Bearer {tenant}-token-for-tests",
                    "Content-Type": "application/json",
                },
                **options,
            )

    return serve


@pytest.fixture
def post(serve):
    async def post(tenant, path, **options):
        async with serve() as send:
            return await send("POST", tenant, path, **options)

    return post


def test_all_tenants_streams_share_a_few_connections(ledger, serve):
    orchestrator = ledger.orchestrator(slots=90)
    jobs = {ledger.submit_job(tenant): tenant for tenant in TENANTS * 30}
    before = ledger.redis.info("clients")["connected_clients"]

    def count_and_finish():
        eventually(lambda: len(ledger.redis.keys(key("watchers", "*"))) == len(jobs))
        assert ledger.redis.info("clients")["connected_clients"] - before <= 16
        for step in orchestrator.take():
            commit_answer(step)

    async def main():
        async with serve() as send:
            streams = (send("GET", tenant, f"/jobs/{id}/events") for id, tenant in jobs.items())
            return await asyncio.gather(asyncio.to_thread(count_and_finish), *streams)

    assert all('"type":"finish"' in response.text for response in asyncio.run(main())[1:])


def test_a_tenant_at_a_limit_is_told_whether_to_try_again(ledger, post):
    ledger.orchestrator(tenants={"acme": Ceiling(jobs=1, calls=1), "spent": Ceiling(daily_tokens=0)})
    ledger.submit_call("acme")
    first, job, other, spent = (
        asyncio.run(post(tenant, "/jobs", json=JOB)) for tenant in ("acme", "acme", "other", "spent")
    )
    call = asyncio.run(post("acme", f"/toolsets/{TOOLSET}/calls", json={"tool": "work"}))

    assert [each.status_code for each in (first, job, call, other, spent)] == [201, 429, 429, 201, 403]
    assert [each.headers.get("Retry-After") for each in (job, call, spent)] == ["1", "1", None]
    assert "most jobs in flight" in job.json()["detail"]


@pytest.mark.parametrize(
    ("output", "children"), [('1,"2",3\\\n' * 40_000, 0), (["a,", 1234567] * 20_000, 1)], ids=["csv", "list"]
)
def test_only_many_values_start_a_process_and_a_result_outlives_it(output, children, monkeypatch, caplog):
    monkeypatch.setattr("sys.executable", "false")
    monkeypatch.setattr(large_json, "_spare", [])
    result = CallResult(output=output).model_dump_json().encode()

    view = asyncio.run(large_json.write_result(result, asyncio.Lock()))

    assert (json.loads(view)["output"], len(caplog.messages)) == (output, children)


def test_one_process_converts_body_after_body_and_is_replaced_if_it_ends():
    def convert(first):
        numbers = list(range(first, first + 50_000))
        assert asyncio.run(large_json.read_body(json.dumps(numbers).encode(), asyncio.Lock())) == numbers
        [child] = large_json._spare
        return child.process

    process = convert(0)
    assert convert(1) is process

    process.kill()
    process.wait()
    assert convert(2) is not process


def test_many_small_records_are_converted_in_another_process(ledger, post, monkeypatch):
    worker, records = ledger.worker(), [{"number": number, "name": "é"} for number in range(20_000)]
    for name in ("parse_json", "CallResult"):
        monkeypatch.setattr(large_json, name, None)

    async def main():
        body = {"tool": "work", "arguments": {"records": records}}
        response = asyncio.create_task(post("acme", f"/toolsets/{TOOLSET}/calls", json=body))
        while not (response.done() or (leases := await asyncio.to_thread(worker.take))):
            await asyncio.sleep(0.01)
        assert leases[0].payload()
        arguments = bytes(leases[0].large_arguments)
        leases[0].finish(CallResult(output=json.loads(arguments)["records"]))
        return (await response).json()

    result = asyncio.run(main())
    assert result["output"] == json.loads(result["text_for_model"]) == records
    refused = asyncio.run(post("acme", "/jobs", content=b"[" + b"1234567890," * 30_000 + b"1e999]"))
    assert (refused.status_code, "too large" in refused.json()["detail"]) == (400, True)
