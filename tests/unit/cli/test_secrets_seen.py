from toolcell import Permissions
from toolcell.cli.tools import _describe, _find_secrets
from toolcell_proto.tools import ToolSpec
from toolcell_runtime.ledger.status import RoleStatus

TOOL = ToolSpec(name="fetch", permissions=Permissions(network=True, secrets=["KEY"]))


def worker(queue, *hosts):
    return RoleStatus(id="w", name="worker", host="h", queues=[queue], secrets={"default": {"KEY": hosts}})


def test_a_worker_that_lacks_the_binding_is_pointed_out_if_it_could_run_the_tool():
    def shown(*workers):
        return _describe(TOOL, _find_secrets(TOOL, workers, "default")).rpartition("KEY: ")[2]

    bound = worker("network-secrets", "a.test")
    assert shown(bound, worker("secrets")) == "a placeholder, filled in for a.test"
    assert shown(bound, worker("network-secrets")).startswith("the tool sees its value on some workers")
