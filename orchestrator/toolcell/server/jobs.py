"""Submitting jobs, following them and deciding their calls."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import Depends, Header, HTTPException, Query, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic_core import to_json

from toolcell.agent import Agent, hosted_tool
from toolcell.client.caller_tools import caller_tool
from toolcell.client.client import AsyncClient
from toolcell.client.job import AsyncJob
from toolcell.coding import code_tools
from toolcell.loop.checks import check_agent_count
from toolcell.server.bodies import AgentFields, Answer, Denial, NewJob, Script
from toolcell.server.limits import MAX_JOBS_PER_PAGE
from toolcell.server.routing import Client, IdempotencyKey, Job, find_workspace, new_router
from toolcell.server.scopes import caller
from toolcell.server.views import JobPage, JobView
from toolcell_proto.errors import UsageError
from toolcell_proto.events import EVENT_ID_PATTERN
from toolcell_proto.jobs import JobStatus

router = new_router("jobs")


@router.post("/jobs", status_code=201)
async def submit_job(body: NewJob, client: Client, key: IdempotencyKey = None) -> JobView:
    """Queue a job. Once this answers, the job is safe in the ledger."""
    job = await client.submit(
        await _agent(body, client),
        body.as_prompt(),
        history=body.history,
        files=() if body.workspace is None else await find_workspace(body.workspace, client),
        context=body.context,
        metadata=body.metadata,
        after=body.after,
        key=key,
        group=body.group,
    )
    return await _view(job)


@router.get("/jobs")
async def list_jobs(
    client: Client,
    status: JobStatus | None = None,
    group: str | None = None,
    before: Annotated[str | None, Query(description="The `next` of the previous page.")] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_JOBS_PER_PAGE)] = 50,
) -> JobPage:
    """Newest first."""
    jobs = await client.jobs(status=status, group=group or None, before=before or None, limit=limit + 1)
    return JobPage(
        jobs=[job.summary for job in jobs[:limit]], next=jobs[limit - 1].id if len(jobs) > limit else None
    )


@router.get("/jobs/{job_id}")
async def read_job(
    job: Job,
    messages: Annotated[bool, Query(description="Whether the result holds the whole conversation.")] = False,
) -> JobView:
    return await _view(job, messages)


@router.get("/jobs/{job_id}/metadata", response_model=dict[str, Any])
async def read_metadata(job: Job) -> Response:
    """As it was submitted."""
    # Indented, so that the page can show the text itself. Parsing it there would round a large number.
    text = to_json((await job.spec()).metadata, indent=2, inf_nan_mode="null")
    return Response(text, media_type="application/json")


async def _resume_point(
    job: Job,
    after: Annotated[
        str | None, Query(pattern=EVENT_ID_PATTERN, description="Begin after this event.")
    ] = None,
    last_event_id: Annotated[
        str | None, Header(pattern=EVENT_ID_PATTERN, description="Overrides `after`.")
    ] = None,
) -> str | None:
    cursor = last_event_id or after
    if cursor and job.summary.status.finished and cursor == (await job.state()).last_event_id:
        raise HTTPException(204)  # The only answer that stops an EventSource from reconnecting.
    return cursor


@router.get(
    "/jobs/{job_id}/events",
    response_class=EventSourceResponse,
    responses={204: {"description": "The job has finished, and the caller has had its last event."}},
)
async def stream_events(
    job: Job, cursor: Annotated[str | None, Depends(_resume_point)]
) -> AsyncIterator[ServerSentEvent]:
    """Each event as JSON with an `id` and a `type`, from the first to `finish`."""
    async with aclosing(job.events(cursor)) as events:
        async for event in events:
            yield ServerSentEvent(id=event.id, data=event)


@router.post("/jobs/{job_id}/cancel")
async def cancel_job(job: Job) -> JobView:
    """End the job and its running tools. A job that has finished stays as it is."""
    await job.cancel()
    return await _view(job)


@router.post("/jobs/{job_id}/calls/{call_id}/approve")
async def approve_call(job: Job, call_id: str) -> JobView:
    await job.approve(call_id, by=caller().label)
    await job.resume()
    return await _view(job)


@router.post("/jobs/{job_id}/calls/{call_id}/deny")
async def deny_call(job: Job, call_id: str, body: Denial | None = None) -> JobView:
    await job.deny(call_id, body.reason if body else None, by=caller().label)
    await job.resume()
    return await _view(job)


@router.post("/jobs/{job_id}/calls/{call_id}/answer")
async def answer_call(job: Job, call_id: str, body: Answer) -> JobView:
    """Give its result to one of the job's `requests`."""
    if "output" not in body.model_fields_set and body.error is None and not body.images:
        raise UsageError('Give an `output` or an `error`. To answer with nothing, send {"output": null}.')
    images = [image.as_image() for image in body.images]
    await job.answer(call_id, body.output, error=body.error, images=images)
    await job.resume()
    return await _view(job)


async def _agent(body: AgentFields, client: AsyncClient) -> Agent:
    check_agent_count(body.size - 1)
    model = body.model.as_model() if isinstance(body.model, Script) else body.model
    if not (model := model or client.services.settings.model):
        raise UsageError('Name a model, such as "google:gemini-3.8-flash". The server has no TOOLCELL_MODEL.')
    tools: list[Any] = [await client.toolset(id) for id in body.toolsets]
    tools += map(hosted_tool, body.hosted_tools)
    if body.code_tools:
        tools.append(code_tools(**await body.code_tools.as_options(client)))
    tools += await client.services.offload(list, (caller_tool(**dict(each)) for each in body.caller_tools))
    tools += [(await _agent(each, client)).as_tool(each.name, each.description) for each in body.agents]
    return Agent(
        model,
        name=body.name,
        instructions=body.instructions,
        tools=tools,
        max_steps=body.max_steps,
        max_tokens=body.max_tokens,
        max_cost=body.max_cost,
        tool_choice=body.tool_choice,
        approval=body.approval,
        output_type=body.output_schema,
        settings=body.settings,
    )


async def _view(job: AsyncJob, messages: bool = False) -> JobView:
    state = await job.state()
    result = await job.result() if state.summary.status.finished else None
    link = await job.trace_link()
    return JobView(
        **dict(state.summary),
        waiting=state.waiting,
        pending=state.pending,
        requests=state.requests,
        result=result if messages or not result else result.model_copy(update={"messages": ()}),
        trace_url=link.url,
        trace_absent=link.absent,
    )
