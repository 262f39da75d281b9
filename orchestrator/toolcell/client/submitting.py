"""Turns a request for a job into its record in the ledger."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from toolcell.client.checks import Prompt, check_context, check_id, check_label, check_prompt
from toolcell.client.history_import import ImportedHistory, import_history
from toolcell.client.services import Archive, Services
from toolcell.client.toolset import HasId
from toolcell.client.workspace import FilesOrWorkspace, content_digest, overlay_files, store_files
from toolcell_proto.errors import NotFoundError, UsageError
from toolcell_proto.fields import check_fields
from toolcell_proto.jobs import AgentSpec, JobResult, JobSpec
from toolcell_proto.sessions import job_session_id
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.idempotency import check_same_request
from toolcell_runtime.ledger.status import JobSummary
from toolcell_runtime.telemetry import caller_context


class JobRequest(NamedTuple):
    """The arguments of `client.submit`, not yet checked."""

    prompt: Prompt
    history: Sequence[Any] | str | bytes | None
    files: FilesOrWorkspace
    context: Mapping[str, Any] | None
    metadata: Mapping[str, Any] | None
    after: HasId | JobResult | str | None
    key: str | None
    key_scope: Literal["tenant", "group"]
    group: str | None


async def submit_job(
    services: Services,
    request: JobRequest,
    resolve_agent: Callable[[], Awaitable[tuple[AgentSpec, list[Archive]]]],
) -> JobSummary:
    ledger, key, after = services.ledger, request.key, request.after
    group = None if request.group is None else check_label("group", request.group)
    id = await _choose_id(services, key, request.key_scope, group)
    earlier = None if after is None else await ledger.read_spec(check_id("job", _id_of(after)))
    text, parts = check_prompt(request.prompt)
    if request.history and earlier:
        raise UsageError("A job continues a history= or another job, and not both. Leave one out.")

    if services.runs_jobs:
        await services.start_roles("orchestrator")
    agent, archives = await resolve_agent()
    if services.runs_jobs:  # Not before, since a worker starts sooner when it is told what it will load.
        await services.start_roles("worker")
    check_fields("agent", agent)
    _check_files_are_seen(agent, request.files)

    imported = ImportedHistory()
    if request.history is not None:
        imported = await services.offload(import_history, request.history, agent.instructions)
    given = await store_files(services, request.files)
    spec = JobSpec(
        id=id,
        tenant=ledger.tenant,
        agent=agent,
        prompt=text,
        prompt_parts=parts,
        history_length=imported.length,
        history_digest=imported.digest,
        context=check_context(request.context),
        metadata=check_context(request.metadata, "metadata"),
        group=group,
        key=key,
        files_digest=key and await content_digest(services, given),
        after=earlier and earlier.id,
        conversation_id=earlier.conversation_id if earlier else id,
        trace=caller_context(),
    )
    inherited = await _final_files(ledger, earlier.id) if earlier else None
    manifest = await overlay_files(services, given, inherited)
    summary = await services.with_bundles(archives, partial(ledger.submit_job, spec, manifest, imported.text))
    if key is not None:
        check_same_request(await ledger.read_spec(id), spec)
    return summary


async def _choose_id(services: Services, key: str | None, key_scope: str, group: str | None) -> str:
    if key_scope not in ("tenant", "group"):
        raise UsageError(f'key_scope is "tenant" or "group", not {key_scope!r:.80}.')
    of_tenant = services.new_id(key, "job")
    if key is None or group is None:
        return of_tenant
    of_group = services.new_id(key, "job", group)
    own, other = (of_group, of_tenant) if key_scope == "group" else (of_tenant, of_group)
    with suppress(NotFoundError):  # The group may have this job already, by a key of the other scope.
        if (await services.ledger.read_job(other)).summary.group == group:
            return other
    return own


async def _final_files(ledger: LedgerClient, job_id: str) -> str | None:
    """The manifest that a job left. Its session commits the files a moment after the job has finished."""
    summary = (await ledger.read_job(job_id)).summary
    if summary.parent_id:
        raise UsageError(f"Job {job_id} is a sub-agent's. Continue {summary.ancestor_ids[-1]} instead.")
    if not summary.status.finished:
        raise UsageError(f"Job {job_id} has not finished. Wait for its result before continuing it.")
    await ledger.wait_until_released(job_session_id(job_id))
    return await ledger.workspace_head(job_id)


def _check_files_are_seen(agent: AgentSpec, files: FilesOrWorkspace) -> None:
    """A session's tools, and a server that has files of its own, do not work on the job's."""
    users = [each for each in agent.all_toolsets if any(tool.permissions.filesystem for tool in each.tools)]
    places = {each.workspace_id or each.session_id for each in users}
    if files and places and None not in places and getattr(files, "id", None) not in places:
        if all(each.workspace_id for each in users):
            raise UsageError(
                "The agent's MCP servers work on the paths that their entries name, so they would not see "
                "the job's files. Name the files there instead."
            )
        raise UsageError(
            "The agent's tools belong to a session, so they would not see the job's files. Give them to the "
            "session instead, with client.session(files=[...]) or session.files.write()."
        )


def _id_of(job: HasId | JobResult | str) -> str:
    return job.job_id if isinstance(job, JobResult) else job if isinstance(job, str) else job.id
