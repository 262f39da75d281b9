"""Looking at a session from outside."""

from tests.support.stack import eventually
from toolcell_runtime.ledger.script import key


def printed(result):
    assert result.ok and result.output["exit_code"] == 0, result.for_model()
    return result.output["stdout"]


def is_awake(stack, session_id):
    return stack.redis.connection.hexists(key("session", session_id), "awake")


def wait_until_saved(stack, session_id):
    def is_saved():
        calls, saved_calls = stack.redis.connection.hmget(key("session", session_id), "calls", "saved_calls")
        return calls == saved_calls

    eventually(is_saved)
