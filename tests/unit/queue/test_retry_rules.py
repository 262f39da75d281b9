from hypothesis import given
from hypothesis import strategies as st

from toolcell_proto.calls import CallError, ErrorKind
from toolcell_proto.tools import ToolSpec
from toolcell_workers.retries import assess, backoff_seconds, rerun_seconds

TOOL = ToolSpec(name="tool", retries=10)


def is_retried(kind, *, claimed=False, had_effect=False):
    error = assess(CallError(kind=kind, message="", retryable=claimed), had_effect=had_effect)
    return backoff_seconds(error, TOOL, 0) is not None


def test_without_an_effect_only_passing_faults_are_retried():
    assert {kind for kind in ErrorKind if is_retried(kind)} == {"timeout", "crashed", "unavailable"}


def test_after_an_effect_only_the_tools_own_word_allows_a_retry():
    assert not any(is_retried(kind, had_effect=True) for kind in ErrorKind)
    assert {kind for kind in ErrorKind if is_retried(kind, claimed=True, had_effect=True)} == {"failed"}


@given(st.integers(0, 9))
def test_backoff_doubles_with_jitter_up_to_a_minute(failures):
    error = CallError(kind=ErrorKind.FAILED, message="", retryable=True)
    waits = {backoff_seconds(error, TOOL, failures) for _ in range(5)}
    longest = min(60, 0.5 * 2**failures)

    assert len(waits) > 1
    assert all(longest / 2 <= wait <= longest for wait in waits)
    assert backoff_seconds(error, TOOL, 10) is None


def test_a_fault_is_waited_out_for_a_minute_but_a_running_tool_can_earn_only_three_reruns():
    early, late = ([rerun_seconds(n, has_begun=begun) for n in range(100)] for begun in (False, True))

    assert 60 <= sum(filter(None, early)) <= 125
    assert len(list(filter(None, late))) == 3


def test_only_a_fault_that_is_not_the_calls_own_invites_the_model_to_repeat_it():
    errors = [assess(CallError(kind=kind, message=""), had_effect=False) for kind in ErrorKind]
    assert [error.kind for error in errors if error.retryable] == ["unavailable"]
