import asyncio
from pathlib import Path

from tests.integration.sandbox.cell import containers_of, processes_of
from tests.support.stack import eventually
from toolcell import Agent, AsyncClient, ScriptedModel

SERVER = Path(__file__).parents[1] / "interop" / "notebook_server.py"


def test_a_finished_jobs_sandbox_is_removed_and_a_waiting_jobs_is_kept(cell, engine):
    tools, worker_id = cell.client.load_mcp(SERVER), cell.stack.workers[0].id

    def start(*lines):
        model = ScriptedModel(*[("note", {"line": line}) for line in lines], "{{result}}")
        return cell.client.submit(Agent(model, tools=[tools], approval={"*": "ask"}), "Go.")

    def approve_next(job, after=None):
        (request,) = eventually(lambda: [each for each in job.pending if each.call_id != after])
        job.approve(request.call_id)
        return request.call_id

    def servers():
        return sum(
            "notebook_server" in processes_of(engine, each) for each in containers_of(engine, worker_id)
        )

    waiting, finished = start(1, 2), start(3)
    first_call = approve_next(waiting)
    eventually(lambda: [each for each in waiting.pending if each.call_id != first_call])
    approve_next(finished)
    finished.result(60)

    eventually(lambda: servers() == 1, every=0.5)
    approve_next(waiting, after=first_call)
    assert '"notes": [1, 2]' in waiting.result(60).text


def test_the_call_behind_a_cancelled_one_gets_a_new_server_and_its_own_answer(cell):
    async def cancel_and_go_on():
        async with AsyncClient(settings=cell.stack.settings()) as client:
            tools = (await client.load_mcp(SERVER)).in_session(id := client.services.new_id())
            await client.services.ledger.create_session(id, tools.spec)
            await tools.call("note", {"line": 1})
            hanging, behind = (
                asyncio.create_task(tools.call(*each)) for each in [["hang"], ["note", {"line": 2}]]
            )
            await asyncio.wait([hanging], timeout=1)
            hanging.cancel()
            result = await behind
            await client.services.close_session(id)
            return result

    result = asyncio.run(cancel_and_go_on())
    assert ('"notes": [2]' in result.for_model(), result.server_restarted) == (True, True)
