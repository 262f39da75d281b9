"""Asks Docker whether a sandbox that ended or fell silent did so by its own doing.

Tool code has no say in Docker's answers. Each function raises UnavailableError if Docker does not answer.
"""

import time
from contextlib import closing, suppress
from typing import Any

from docker import APIClient
from docker.errors import APIError, NotFound

from toolcell_workers.engine.connection import connect_docker, engine_errors, events_so_far

_REQUEST_SECONDS = 20
_SAMPLE_SECONDS = 0.3
_BUSY_SHARE = 0.02  # Of one core. An idle supervisor uses far less.
_UNANSWERED = "Docker stopped answering while the tool ran"
# A tool cannot signal the supervisor, which exits with 0 only when it has lost the worker.
_OUTSIDE_ENDINGS = {
    "0": "it lost its connection to the worker",
    "137": "it was killed or removed from outside, or its connection to the worker broke",
    "143": "it was stopped from outside",
    "255": "Docker lost track of it",
}


def outside_cause_of_end(name: str) -> str | None:
    """For a container that has been removed, and not for want of memory. None if it crashed."""
    with closing(connect_docker()) as docker, engine_errors(_UNANSWERED):
        if not (deaths := _events(docker.api, name, "die")):
            return "Docker has no record of how, and may have restarted"
        return _OUTSIDE_ENDINGS.get(deaths[0]["Actor"]["Attributes"].get("exitCode"))


def outside_cause_of_silence(name: str, *, may_be_idle: bool) -> str | None:
    """For a container that is overdue. A tool can hold up its supervisor only by keeping the CPU busy.

    `may_be_idle` is for the imports, whose time the supervisor does not keep.
    """
    with closing(connect_docker()) as docker, engine_errors(_UNANSWERED):
        api = docker.api
        api.timeout = _REQUEST_SECONDS
        try:
            if api.inspect_container(name)["State"]["Paused"] or _events(api, name, "pause"):
                return "it was paused from outside"
            if may_be_idle or _is_busy(api, name):
                return None
        except NotFound:
            return "it was gone, and its connection to the worker had stalled"
        return "it was frozen, or its connection to the worker had stalled"


def _is_busy(api: APIClient, name: str) -> bool:
    def used_seconds() -> float:
        with suppress(APIError, KeyError):  # It has just ended.
            stats: Any = api.stats(name, stream=False, one_shot=True)
            return float(stats["cpu_stats"]["cpu_usage"]["total_usage"]) / 1e9
        return 0

    before = used_seconds()
    time.sleep(_SAMPLE_SECONDS)
    return used_seconds() - before > _BUSY_SHARE * _SAMPLE_SECONDS


def _events(api: APIClient, name: str, kind: str) -> list[dict[str, Any]]:
    api.timeout = _REQUEST_SECONDS
    return events_so_far(api, name, kind)
