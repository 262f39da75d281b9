import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolcell import Permissions, UsageError
from toolcell_proto.grants import describe_missing, missing_grants, parse_grants
from toolcell_proto.hosts import Host
from toolcell_proto.tools import ToolSpec


def test_equal_requests_are_equal_and_hashable_however_they_were_written():
    one = Permissions(network=["API.Example.com.", "bücher.example:443", "0:0::1"], secrets=["B", "A", "A"])
    other = Permissions(network={"[::1]", "xn--bcher-kva.example:443", "api.example.com"}, secrets=("A", "B"))
    assert len({one, other, Permissions.model_validate_json(one.model_dump_json())}) == 1
    assert Permissions(network=[]) == Permissions()


@pytest.mark.parametrize(
    ("request_", "told"),
    [
        ({"network": "api.example.com"}, r"even of one: \['api.example.com'\]"),
        ({"secrets": "API_KEY"}, "even of one"),
        ({"network": ["https://api.example.com/v1"]}, "no scheme or path"),
        ({"network": [443]}, "list of strings"),
        ({"secrets": ["API KEY"]}, "letters, digits and underscores"),
        ({"secrets": ["*"]}, "letters, digits and underscores"),
        ({"scopes": ["orders:*"]}, "scope's name"),
        ({"scopes": [f"s{n}" for n in range(257)]}, "at most 256"),
        ({"filesystem": "write"}, "Give True to read and write"),
        ({"netwrok": True}, "netwrok"),
    ],
)
def test_a_bad_request_is_explained(request_, told):
    with pytest.raises(ValueError, match=told):
        Permissions(**request_)


@pytest.mark.parametrize(
    "text",
    [
        *("", "*", "a.*.com", "*a.com", "a..com", "a.com:0", "a.com:65536", "a.com:", "a.com/", "u@a.com"),
        *("a.com\n", "a.com\r\nHost: b", "a\0.com", "127.1", "0x7f000001", "2130706433", "0177.0.0.1"),
        *("fe80::1%eth0", "[a.com]", "a" * 64 + ".com"),
    ],
)
def test_what_is_not_plainly_a_host_is_refused(text):
    with pytest.raises(ValueError, match="is not a host"):
        Host.parse(text)


@settings(derandomize=True, max_examples=300)
@given(st.text("a1.:*[]fé。 ", max_size=12) | st.ip_addresses().map(str))
def test_a_parsed_host_reads_back_the_same(text):
    try:
        host = Host.parse(text)
    except ValueError:
        return
    assert Host.parse(str(host)) == host and host.covers(host)


@pytest.mark.parametrize(
    ("grant", "asked", "covered"),
    [
        ("network", True, True),
        ("network", ["a.example:1"], True),
        ("network:a.example", True, False),
        ("network:A.example", ["a.example:1"], True),
        ("network:a.example:1", ["a.example"], False),
        ("network:a.example:1", ["a.example:2"], False),
        ("network:a.example", ["b.a.example"], False),
        ("network:*.a.example", ["c.b.a.example", "*.b.a.example", "*.a.example:1"], True),
        ("network:*.a.example", ["a.example"], False),
        ("network:*.a.example", ["nota.example"], False),
        ("network:b.a.example", ["*.a.example"], False),
        ("scope:*", True, False),
    ],
)
def test_a_network_grant_covers_only_what_it_names(grant, asked, covered):
    assert (not missing_grants(Permissions(network=asked), parse_grants([grant]))) == covered


def test_secrets_and_scopes_need_grants_of_their_own_kind():
    asked = Permissions(secrets=["DB_URL", "KEY"], scopes=["orders:read", "KEY"])
    grants = parse_grants(["secret:DB_*", "scope:orders:*", "scope:KEY", "network"])
    assert missing_grants(asked, grants) == ["secret:KEY"]


def test_files_need_a_grant_only_beside_the_network():
    assert missing_grants(Permissions(filesystem=True), []) == []
    assert missing_grants(Permissions(filesystem="read", network=True), ["network"]) == ["filesystem"]


def test_a_missing_grant_is_named_as_a_flag_and_in_python():
    tool = ToolSpec(name="fetch", permissions=Permissions(network=["*.a.example"], secrets=["KEY"]))
    message = describe_missing(tool, [])
    assert "`--allow 'network:*.a.example' --allow secret:KEY`" in message
    assert "allow=['network:*.a.example', 'secret:KEY']" in message
    assert describe_missing(tool, ["network", "secret:KEY"]) is None


@pytest.mark.parametrize(
    "allow", ["network", ["net"], ["network:"], ["secret"], ["secret:[A-Z]"], ["filesystem:read"]]
)
def test_a_grant_that_means_nothing_is_refused(allow):
    with pytest.raises(UsageError, match=r"not a grant|in a list"):
        parse_grants(allow)


@pytest.mark.parametrize("allow", [None, True])
def test_what_is_no_list_of_grants_is_refused(allow):
    with pytest.raises(UsageError, match="Give a list of grants"):
        parse_grants(allow)
