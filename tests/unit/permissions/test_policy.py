import pytest

from tests.support.gate import call_of
from toolcell import Permissions
from toolcell_proto.hosts import Host
from toolcell_proto.limits import MB
from toolcell_proto.routing import queue_for
from toolcell_proto.wire.allowlist import PACKAGE_INDEX
from toolcell_runtime.settings import Settings
from toolcell_workers.policy import allowlist_for, fit_to_ceiling, refusal

WANTS_KEY = {"permissions": Permissions(secrets=["KEY"]), "grants": ["secret:KEY"]}


def decide(call, **operator):
    settings = Settings(**operator)
    return refusal(fit_to_ceiling(call, settings), settings)


def test_a_request_without_its_grant_is_refused_by_the_flags_name():
    permissions = Permissions(network=["a.example"])
    assert "--allow network:a.example" in decide(call_of(permissions=permissions))
    assert decide(call_of(permissions=permissions, grants=["network"])) is None


def test_installing_packages_needs_its_own_grant_and_no_other():
    permissions = Permissions(packages=True, filesystem=True)
    assert "`--allow packages`" in decide(call_of(permissions=permissions, grants=["network", "filesystem"]))
    call = call_of(permissions=permissions, grants=["packages"])
    assert (decide(call), queue_for(permissions), call.is_harmless) == (None, "network", True)
    assert allowlist_for(call, Settings()).refusal(PACKAGE_INDEX) is None
    assert allowlist_for(call, Settings()).refusal(Host("a.example", 443))
    assert "packages" not in Permissions().model_dump_json()


@pytest.mark.parametrize("network", [True, ["*.internal"], [PACKAGE_INDEX.name]])
def test_no_network_grant_opens_the_package_index(network):
    allowlist = allowlist_for(call_of(permissions=Permissions(network=network)), Settings())
    assert "--allow packages" in allowlist.refusal(PACKAGE_INDEX)


def test_the_code_tools_are_told_which_grant_to_ask_the_user_for():
    call = call_of()
    assert allowlist_for(call, Settings()) is None
    call = call.model_copy(update={"toolset": call.toolset.model_copy(update={"has_kernel": True})})
    allowlist = allowlist_for(call, Settings())
    for host, grant in [(Host("a.example", 443), "network:a.example"), (PACKAGE_INDEX, "packages")]:
        told = allowlist.refusal(host)
        assert f"`--allow {grant}`" in told and f"allow=['{grant}']" in told and "Permissions" not in told
        assert told.endswith(".")


def test_a_caller_cannot_grant_more_than_the_ceiling():
    ceiling = {"allow": ["network:*.a.example"]}
    wide = call_of(permissions=Permissions(network=True), grants=["network"])
    narrow = call_of(permissions=Permissions(network=["b.a.example"]), grants=["network"])
    assert "`allow` in the [ceiling] table" in decide(wide, ceiling=ceiling)
    assert decide(narrow, ceiling=ceiling) is None


def test_only_the_default_tenant_has_secrets_unless_the_operator_lists_another():
    assert decide(call_of(**WANTS_KEY)) is None
    assert decide(call_of(**WANTS_KEY), ceiling={"allow": ["network"]})
    guest = call_of("guest", **WANTS_KEY)
    assert "[tenants.guest]" in decide(guest)
    assert decide(guest, ceiling={"allow": ["secret:*"]})
    assert decide(guest, tenants={"guest": {"retries": 1}})
    assert decide(guest, tenants={"other": {"allow": ["secret:KEY"]}})
    assert decide(guest, tenants={"guest": {"allow": ["secret:KEY"]}}) is None


def test_a_tenants_entry_inherits_what_it_does_not_set():
    settings = Settings(ceiling={"allow": [], "retries": 1}, tenants={"guest": {"timeout_seconds": 5}})
    ceiling = settings.ceiling_for("guest")
    assert (ceiling.allow, ceiling.retries, ceiling.timeout_seconds) == ((), 1, 5)


@pytest.mark.parametrize(
    ("declared", "told"),
    [
        ({"timeout_seconds": 3601}, "`timeout` can be at most 3600 s"),
        ({"memory_bytes": 10**400}, "`memory` can be at most 4096 MB"),
        ({"disk_bytes": 4097 * MB}, "`disk` can be at most 4096 MB"),
        ({"retries": 11}, "`retries` can be at most 10"),
    ],
)
def test_a_limit_above_the_ceiling_is_refused(declared, told):
    assert told in decide(call_of(**declared))


def test_limits_left_at_their_defaults_sink_to_a_lower_ceiling():
    settings = Settings(ceiling={"timeout_seconds": 5, "memory": 128 * MB})
    call = fit_to_ceiling(call_of(), settings)
    assert (call.tool.timeout_seconds, call.tool.memory_bytes, call.tool.disk_bytes) == (
        5,
        128 * MB,
        512 * MB,
    )
    assert refusal(call, settings) is None
    assert refusal(fit_to_ceiling(call_of(timeout_seconds=30), settings), settings)
