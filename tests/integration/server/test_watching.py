"""What the page's routes cost: they read only what is new, and stop at their limits."""

import asyncio

from toolcell import Agent, AsyncClient, ScriptedModel
from toolcell.server import search, timelines
from toolcell_runtime.ledger.client import LedgerClient


def with_client(stack, tenant, work):
    async def run():
        async with AsyncClient(tenant=tenant, settings=stack.settings()) as client:
            return await work(client)

    return asyncio.run(run())


def test_a_search_stops_at_its_limit_says_so_and_goes_on_from_there(stack, monkeypatch):
    monkeypatch.setattr(search, "MAX_SEARCHED", 4)
    monkeypatch.setattr(search, "_READ_AT_ONCE", 2)

    async def work(client):
        prompts = ["Straße 1", *["other"] * 5, "STRASSE 2"]
        jobs = [await client.submit(Agent(ScriptedModel("Hi.")), prompt) for prompt in prompts]
        first = await search.search_jobs(client, "strasse")
        second = await search.search_jobs(client, "strasse", before=first.next)
        assert [([job.title for job in each.jobs], each.searched) for each in (first, second)] == [
            (["STRASSE 2"], 4),
            (["Straße 1"], 3),
        ]
        assert (first.searched_back_to, second.next) == (jobs[3].summary.created, None)
        assert [job.id for job in (await search.search_jobs(client, jobs[0].id)).jobs] == [jobs[0].id]
        assert not (await search.search_jobs(client, jobs[-1].id[5:15])).jobs
        keyed = await client.submit(Agent(ScriptedModel("Hi.")), "Zoë Müller", key="inv-45")
        for words, found in {"zoe muller": [keyed.id], "INV-45": [keyed.id], "inv-4": []}.items():
            assert [job.id for job in (await search.search_jobs(client, words)).jobs] == found

    with_client(stack, "searcher", work)


def test_watching_a_job_reads_each_event_once(stack, monkeypatch):
    read, read_events = [], LedgerClient.read_events

    async def counting(*arguments):
        read.extend(events := await read_events(*arguments))
        return events

    async def work(client):
        job = await client.submit(Agent(ScriptedModel([("missing", {})] * 100, "Done.")), "Go.")
        await job.result()
        count = len(await job.history())
        monkeypatch.setattr(LedgerClient, "read_events", counting)
        kept = timelines.Timelines()
        await asyncio.gather(*(kept.read(job) for _ in range(3)))
        timeline, _ = await kept.read(job)
        assert (len(read), len(timeline.entries())) == (count, 103)

    with_client(stack, "watcher", work)
