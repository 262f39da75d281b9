"""A caller's code calls tools: in a session, and in a clean script."""

import pytest

from tests.support.stack import eventually
from toolcell import UsageError, code_tools
from toolcell_proto.calls import MAX_CALLS_PER_CELL

CATCH = """
def catch(function, *arguments, **named):
    try:
        return function(*arguments, **named)
    except ToolError as failure:
        return failure.error
"""


def printed(result):
    assert result.ok and not result.output["stderr"], result.for_model()
    return result.output["stdout"].strip()


def test_tools_are_functions_in_loops_and_threads(session):
    cell = """
import asyncio, datetime, os
from concurrent.futures import ThreadPoolExecutor
print(sum(add(n, b=n) for n in range(5)), add(1), list(ThreadPoolExecutor(8).map(add, range(8))))
print(await asyncio.gather(asyncio.to_thread(add, 1, 2), asyncio.to_thread(echo, "é")))
print(shop_order([{"item": "tea"}], datetime.date(2030, 1, 2)))
print(echo("x" * 100_000) == "x" * 100_000, key_length(), "SHOP_KEY" in os.environ)
"""
    assert printed(session.run_python(cell)).splitlines() == [
        "20 2 [1, 2, 3, 4, 5, 6, 7, 8]",
        "[3, 'é']",
        "{'items': ['small tea'], 'day': '2030-01-02'}",
        "True 13 False",
    ]


def test_a_failed_call_is_an_exception_that_the_code_can_catch(session):
    cell = """
error = catch(stock, "mango")
print(error.kind, error.code, error.message, error.details, error.may_have_run)
print(catch(add, "one").kind, catch(add, float("nan")).kind, catch(add, object()).kind)
"""
    assert printed(session.run_python(CATCH + cell)).splitlines() == [
        "failed unknown_item We sell no mango. {'have': ['tea']} False",
        "invalid_arguments invalid_arguments invalid_arguments",
    ]
    trace = session.run_python("stock('fig')").output["stderr"]
    assert trace.endswith("ToolError: stock: unknown_item: We sell no fig.\n") and "calls.py" not in trace
    assert "add(a, b): missing a required argument" in session.run_python("add()").output["stderr"]


def test_the_worker_decides_what_can_be_called(session):
    cell = r"""
import json
from toolcell_runner.template.channel import ask
for request in b"run_shell\n{}", b"add\n[1]", b'add\n{"a": 1e999}', b"\xff", b'refund\n{"order": 1}':
    print(json.loads(ask("call", request))["error"]["kind"])
"""
    kinds = ["unknown_tool", "invalid_arguments", "invalid_arguments", "unknown_tool", "denied"]
    assert printed(session.run_python(cell)).split() == kinds


def test_a_cell_may_make_only_so_many_calls(session):
    cell = f"""
from toolcell_runner.template.channel import ask
for _ in range({MAX_CALLS_PER_CELL - 1}):
    ask("call", b"nothing")
print(add(1), catch(add, 1).message)
"""
    assert printed(session.run_python(CATCH + cell)).startswith("2 A cell may make 1,000 calls")
    assert printed(session.run_python("add(2)")) == "3"


def test_with_no_job_a_destructive_tool_runs_only_if_the_caller_approves(session):
    asked, cell = [], CATCH + "for n in 1, 2: print(getattr(r := catch(refund, n), 'message', r))"

    def decide(request):
        asked.append((request.name, request.arguments, request.deadline is not None))
        return request.arguments["order"] == 1 or "too late"

    blanket = session.tools.call("run_python", {"code": cell}, approved=True)
    assert printed(blanket).count("there is no way to ask") == 2
    said = printed(session.run_python(cell, on_approval=decide))
    assert said == "Refunded 1.\nA person denied this call: too late"
    assert asked == [("refund", {"order": 1}, True), ("refund", {"order": 2}, True)]


def test_nobody_is_asked_to_approve_an_argument_of_the_wrong_type(session):
    asked = []
    cell = CATCH + "print(catch(refund, 'seven').kind, refund('7'))"

    result = session.run_python(cell, on_approval=lambda request: not asked.append(request.arguments))

    assert (printed(result), asked) == ("invalid_arguments Refunded 7.", [{"order": "7"}])


def test_a_cell_and_its_tools_see_each_others_files(session):
    cell = """
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
def work(name):
    Path(name).write_text(name)
    shout(name, f"{name}.out")
    return Path(f"{name}.out").read_text()
print(*ThreadPoolExecutor(3).map(work, "abc"))
Path("a").unlink()
"""
    result = session.run_python(cell)
    assert printed(result) == "A B C"
    assert sorted(change.path for change in result.files) == ["a.out", "b", "b.out", "c", "c.out"]
    assert session.files.read("c.out") == b"C"


def test_the_functions_survive_a_fork_and_a_restart_and_are_no_variables(session):
    result = session.run_python("from functools import partial\nplus = partial(add, 10)\necho = 5")
    assert "`del echo` brings it back" in result.output["stderr"]
    with session.fork() as branch:
        assert printed(result := branch.run_python("plus(1), add(1), echo")) == "(11, 2, 5)"
        assert not (result.lost and result.lost.variables)
        assert not branch.run_python("import os; os._exit(1)").ok
        assert printed(branch.run_python("add(2)")) == "3"
    assert printed(session.run_python("del echo\necho('at once')")) == "'at once'"
    assert printed(session.run_python("echo('back')")) == "'back'"


def test_an_open_call_does_not_lengthen_the_timeout_and_ends_with_its_cell(session, client):
    cell = "import threading, time\nthreading.Thread(target=catch, args=[nap, 50]).start()\ntime.sleep(30)"
    assert session.run_python(CATCH + cell, timeout=0.5).error.kind == "timeout"
    eventually(lambda: not any(role.busy for role in client.status().roles), seconds=30)


@pytest.mark.slow
def test_a_clean_script_calls_tools_and_owns_up_to_their_effects(client, shop):
    with pytest.raises(UsageError, match=r"shout uses the workspace.*without\('shout'\)"):
        client.load(code_tools(calls=[shop]))
    code = client.load(code_tools(calls=[shop.without("shout")]))

    threads = "from concurrent.futures import ThreadPoolExecutor as T\nprint(list(T(4).map(add, range(4))))"
    for start in ("", "import sys; sys.path\n"):  # The second needs a new interpreter.
        said = printed(code.call("run_python", {"code": f"{start}{CATCH}{threads}\ncatch(stock, 'a').code"}))
        assert said == "[1, 2, 3, 4]\n'unknown_item'"

    def overrun(call):
        script = {"code": f"import time\n{call}\ntime.sleep(60)"}
        error = code.call("run_python", script, timeout=4, on_approval=lambda _: True).error
        return error.kind, error.may_have_run

    assert [overrun("add(1)"), overrun("refund(1)")] == [("timeout", False), ("timeout", True)]


def test_what_code_cannot_call_is_refused_with_the_remedy(client, shop, session):
    mistakes = {
        "Decorate it with @tool": [len],
        "client.load": "shop.py",
        "2 tools named 'add'": [shop, shop.only("add")],
        "a session's tools": [session.tools],
    }
    for message, calls in mistakes.items():
        with pytest.raises(UsageError, match=message):
            client.session(calls=calls)


def test_the_notices_of_calls_come_once_each_with_the_cells_result(session):
    result = session.run_python("key_length(True), key_length(True)")
    assert result.notices == ("key_length: Secrets in the returned value were replaced by [redacted].",)


@pytest.mark.slow
def test_a_cells_calls_may_have_only_so_many_bytes(session):
    cell = """
from toolcell_runner.template.channel import ask
print([b"256 MB" in ask("call", b"x" * 15 * 2**20) for _ in range(18)].index(True))
"""
    assert printed(session.run_python(cell)) == "17"
