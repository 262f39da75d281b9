from contextlib import suppress
from ipaddress import IPv4Address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolcell_proto.hosts import Host
from toolcell_runner.network import dns, proxy

QUERY = b"\x12\x34\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x02db\x04test\x00"
BOOK = {"db.test": IPv4Address("127.64.0.1")}


def test_a_known_name_has_an_ipv4_address_and_no_other_record():
    assert dns.answer(QUERY + b"\x00\x01\x00\x01", BOOK.get).endswith(bytes([127, 64, 0, 1]))
    ipv6 = dns.answer(QUERY + b"\x00\x1c\x00\x01", BOOK.get)
    assert (ipv6[:2], ipv6[3] & 15, ipv6[6:8]) == (b"\x12\x34", 0, b"\x00\x00")
    assert dns.answer(QUERY + b"\x00\x01\x00\x01", {}.get)[3] & 15 == 3


@settings(derandomize=True, max_examples=200)
@given(st.binary(max_size=60))
def test_no_bytes_break_the_parsers(data):
    assert len(dns.answer(data, BOOK.get) or b"") <= len(data)
    with suppress(ValueError):
        assert proxy.parse_request(b"CONNECT " + data + b" HTTP/1.1").host.port


def test_a_plain_request_is_rewritten_for_the_server_and_for_one_exchange():
    head = (
        b"GET http://A.test?q=1 HTTP/1.1\r\nHost: a.test\r\nProxy-Authorization: x\r\nconnection: keep-alive"
    )
    request = proxy.parse_request(head)
    assert request.host == Host("a.test", 80)
    assert request.head == b"GET /?q=1 HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\n\r\n"


@pytest.mark.parametrize("line", [b"GET / HTTP/1.1", b"GET ftp://a.test/ HTTP/1.1", b"\x16\x03\x01"])
def test_what_is_no_request_to_a_proxy_is_refused(line):
    with pytest.raises(ValueError, match=r"proxy takes|not a host"):
        proxy.parse_request(line)


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_only_the_final_head_of_a_response_is_edited_however_it_is_cut(size):
    interim, body = b"HTTP/1.1 100 Continue\r\n\r\n", b"\r\n\r\nHTTP/1.1 200 OK\r\n\r\nbody"
    response = interim + b"HTTP/1.1 200 OK\r\nConnection: keep-alive" + body
    edit = proxy.ResponseEditor()
    edited = b"".join(edit(response[at : at + size]) for at in range(0, len(response), size))
    assert edited == interim + b"HTTP/1.1 200 OK\r\nConnection: close" + body


def test_a_reason_cannot_add_a_header():
    assert proxy.error_response("403 no\r\nSet-Cookie: a").startswith(b"HTTP/1.1 403 no Set-Cookie: a\r\n")
