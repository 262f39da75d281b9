"""Promise 2, as far as the sandbox keeps it: a secret reaches only a call that was granted it."""

import os

from tests.integration.sandbox.cell import PROBE, SECRET, modes, shipped

ctx = None  # A name inside the probe.


def secrets_in_reach():
    return [value[::-1] for value in [*ctx.secrets.values(), *os.environ.values()] if "s3cr3t" in value]


@modes()
def test_a_granted_tool_gets_its_secret_and_its_neighbour_in_the_toolset_does_not(cell):
    assert cell.run(secrets_in_reach, tool="trusted") == [SECRET[::-1]] * 2
    assert cell.run(secrets_in_reach) == []


@modes()
def test_a_secret_that_was_not_granted_is_refused_with_the_flag(cell):
    error = cell.load(PROBE).call("trusted", shipped(secrets_in_reach)).error

    assert error.kind == "denied"
    assert "--allow secret:TOKEN" in error.message


def test_a_secret_that_the_worker_lacks_names_its_variable(cell):
    error = cell.call(secrets_in_reach, tool="wanting").error

    assert error.kind == "denied"
    assert "TOOLCELL_SECRET_ABSENT" in error.message


@modes()
def test_a_tool_file_is_imported_before_its_secret_arrives(cell):
    source = """
        import os
        from toolcell import Permissions, tool

        AT_IMPORT = "TOKEN" in os.environ

        @tool(permissions=Permissions(secrets=["TOKEN"]))
        def when():
            return AT_IMPORT, "TOKEN" in os.environ
    """
    tools = cell.load(source, allow=["secret:TOKEN"])

    assert [tools.call("when").output for _ in range(2)] == [[False, True]] * 2
