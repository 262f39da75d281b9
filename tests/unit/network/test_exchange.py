"""The HTTP between a tool and a bound host, with both played from scripts that are cut anywhere."""

import asyncio
import base64
import gzip
import html
import json
import tracemalloc
import zlib
from types import SimpleNamespace
from urllib.parse import quote, quote_plus

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolcell_proto.hosts import Host
from toolcell_workers.network.echoes import ReplyBody, echoes_of
from toolcell_workers.network.exchange import Exchange
from toolcell_workers.network.rewriting import HttpRefusal, Rewriter
from toolcell_workers.secrets import BoundSecret

VALUE = "sk-9f/Q+x&7Lm2<é>Zp4Tt8Vw1=".encode()
KEY = BoundSecret("KEY", (Host("api.test"),), VALUE)
ELSEWHERE = BoundSecret("ELSEWHERE", (Host("other.test"),), b"0ther-v4lue-entirely")
PLACEHOLDER = KEY.placeholder
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
SPELLINGS = [
    VALUE,
    quote(VALUE, safe="").encode(),
    quote_plus(quote(VALUE, safe="")).encode(),
    json.dumps(VALUE.decode())[1:-1].encode(),
    html.escape(VALUE.decode()).encode(),
    repr(VALUE)[2:-1].encode(),
    base64.b64encode(VALUE),
    rb"sk-9f/Q+x\u00267Lm2\u003c%s\u003eZp4Tt8Vw1\u003d" % "é".encode(),  # Gson's JSON, and nearly Go's.
    rb"sk-9f/Q\u002Bx\u00267Lm2\u003C\u00E9\u003EZp4Tt8Vw1=",  # .NET's JSON.
    b"sk-9f%2fQ%2bx%267Lm2%3c%c3%a9%3eZp4Tt8Vw1%3d",  # .NET's URLs.
    b"sk-9f&#x2F;Q&#43;x&amp;7Lm2&lt;&eacute;&gt;Zp4Tt8Vw1&#061;",
    VALUE.lower(),  # As a host's or a header's name comes back.
]
COMPRESSIONS = [
    (b"identity", bytes),
    (b"gzip", gzip.compress),
    (b"GZIP", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
    (b"deflate", zlib.compress),
    (b"deflate", lambda data: zlib.compress(data, wbits=-15)),
]
seeded = settings(max_examples=100, derandomize=True, deadline=None)
cuts = st.lists(st.integers(1, 60), min_size=1, max_size=8)


def cut(data, sizes):
    pieces = []
    while data:
        size = sizes[len(pieces) % len(sizes)]
        pieces.append(data[:size])
        data = data[size:]
    return pieces


def chunked(pieces, trailers=b""):
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\n%s\r\n" % trailers


def get(*headers, target=b"/", host=b"api.test", method=b"GET"):
    return b"\r\n".join([b"%s %s HTTP/1.1" % (method, target), b"Host: " + host, *headers, b"", b""])


class Script:
    """A peer that gives the pieces in its queue, and keeps what it is sent."""

    def __init__(self):
        self.pieces, self.got = asyncio.Queue(), b""
        self.read = self.pieces.get

    def say(self, pieces):
        for piece in pieces:
            self.pieces.put_nowait(piece)

    async def write(self, data):
        self.got += data

    async def end(self):
        pass


class ScriptedServer(Script):
    """Gives the next reply for each whole request, and hangs up after the last."""

    def __init__(self, replies):
        super().__init__()
        self._replies, self._http, self.requests = list(replies), h11.Connection(h11.SERVER), []

    async def write(self, data):
        self.got += data
        self._http.receive_data(data)
        while isinstance(event := self._http.next_event(), h11.Event):
            if isinstance(event, h11.Request):
                self.requests.append(
                    SimpleNamespace(target=event.target, fields=dict(event.headers), body=b"")
                )
            elif isinstance(event, h11.Data):
                self.requests[-1].body += event.data
            else:
                self._http = h11.Connection(h11.SERVER)
                self.say(self._replies.pop(0) + [b""] * (not self._replies))

    async def end(self):
        if self._http.their_state is not h11.IDLE or self._http.trailing_data[0]:
            self.say([b""])


def converse(sent, *replies, sizes=(1 << 20,), secrets=(KEY, ELSEWHERE), is_encrypted=True, is_private=False):
    async def run():
        tool, server, notes = Script(), ScriptedServer(cut(each, sizes) for each in replies or [OK]), []
        rewriter = Rewriter(
            Host("api.test", 443 if is_encrypted else 80),
            secrets,
            notes.append,
            is_encrypted=is_encrypted,
            is_private=is_private,
        )
        tool.say([*cut(sent, sizes), b""])
        exchange = Exchange(tool, server, rewriter, notes.append)
        async with asyncio.timeout(30):
            try:
                await exchange.run(lambda: None)
            except HttpRefusal as refusal:
                await exchange.refuse(refusal)
        return SimpleNamespace(
            tool=tool.got, server=server.got, requests=server.requests, notes=" ".join(notes)
        )

    outcome = asyncio.run(run())
    assert not any(each in outcome.tool + outcome.notes.encode() for each in SPELLINGS)
    return outcome


def read_replies(data, method="GET"):
    """As a client reads them. Raises h11.RemoteProtocolError for one that is cut short."""
    replies = []
    while data:
        http, body = h11.Connection(h11.CLIENT), b""
        http.send(h11.Request(method=method, target="/", headers={"Host": "a"}.items()))
        http.receive_data(data)
        http.receive_data(b"")
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                body += event.data
            else:
                head = event
        fields = dict([*head.headers, *event.headers])
        replies.append(SimpleNamespace(status=head.status_code, fields=fields, body=body))
        data = http.trailing_data[0]
    return replies


@seeded
@given(
    st.lists(st.tuples(st.binary(max_size=80) | st.just(PLACEHOLDER), st.booleans()), min_size=1, max_size=3),
    st.text("abc@.", max_size=5).map(str.encode),
    cuts,
)
def test_requests_get_the_value_and_keep_their_bodies_however_they_are_cut(bodies, user, sizes):
    login = b"Authorization: basic " + base64.b64encode(b"%s:%s" % (user, PLACEHOLDER))
    sent = b"".join(
        get(
            login,
            b"X-Key: Bearer " + PLACEHOLDER,
            b"Transfer-Encoding: chunked" if is_chunked else b"Content-Length: %d" % len(body),
            target=b"/a?key=%s&b=1" % PLACEHOLDER,
            method=b"POST",
        )
        + (chunked(cut(body, sizes)) if is_chunked else body)
        for body, is_chunked in bodies
    )
    outcome = converse(sent, *[OK] * len(bodies), sizes=sizes)
    assert [request.body for request in outcome.requests] == [body for body, _ in bodies]
    for request in outcome.requests:
        assert request.target == b"/a?key=%s&b=1" % quote(VALUE, safe="").encode()
        assert request.fields[b"x-key"] == b"Bearer " + VALUE
        assert request.fields[b"authorization"] == b"Basic " + base64.b64encode(b"%s:%s" % (user, VALUE))
    assert [reply.status for reply in read_replies(outcome.tool)] == [200] * len(bodies)
    assert ("The body of a request" in outcome.notes) == any(body == PLACEHOLDER for body, _ in bodies)


@settings(seeded, max_examples=200)
@given(
    st.lists(
        st.sampled_from([*SPELLINGS, b"sk-9f", b"\n", b" ", b"\xff", b"[redacted", b"x" * 90]), max_size=8
    ),
    st.sampled_from(COMPRESSIONS),
    st.sampled_from(["length", "chunks", "close"]),
    cuts,
    cuts,
)
def test_a_reply_has_placeholders_for_its_echoes_however_it_is_cut(
    parts, compression, framing, chunks, sizes
):
    encoding, compress = compression
    body = compress(b"".join(parts))
    head = b"HTTP/1.1 103 Hints\r\nLink: %s\r\n\r\nHTTP/1.1 200 %s\r\nX-Echo: <%s>\r\n" % ((VALUE,) * 3)
    rest = {
        "length": b"Content-Length: %d\r\n\r\n%s" % (len(body), body),
        "chunks": b"Transfer-Encoding: chunked\r\n\r\n"
        + chunked(cut(body, chunks), b"X-Late: %s\r\n" % VALUE),
        "close": b"\r\n" + body,
    }[framing]
    outcome = converse(get(), head + b"Content-Encoding: %s\r\n" % encoding + rest, sizes=sizes)
    [reply] = read_replies(outcome.tool)
    assert reply.body == b"".join(PLACEHOLDER if part in SPELLINGS else part for part in parts)
    assert reply.fields[b"x-echo"] == b"<%s>" % PLACEHOLDER and b"content-encoding" not in reply.fields
    assert reply.fields.get(b"x-late") == (PLACEHOLDER if framing == "chunks" else None)


@seeded
@given(st.data(), cuts)
def test_a_damaged_reply_gives_nothing_away(data, sizes):
    whole = b"HTTP/1.1 200 OK\r\nA: %s\r\nTransfer-Encoding: chunked\r\n\r\n" % VALUE + chunked([VALUE] * 2)
    place = data.draw(st.integers(1, len(whole)))
    ending = data.draw(st.sampled_from([b"", b"\0" + whole[place:], b"\r\n" + VALUE + whole[place:]]))
    converse(get(), whole[:place] + ending, sizes=sizes)


@seeded
@given(st.data(), cuts)
def test_a_damaged_request_never_takes_the_value_to_another_host(data, sizes):
    whole = get(b"X-Key: " + PLACEHOLDER)
    place = data.draw(st.integers(0, len(whole)))
    damage = st.sampled_from(
        [b"\r", b"\n", b" ", b"\0", b"\r\nHost: other.test", b".other.test", b"@", b":1"]
    )
    outcome = converse(whole[:place] + data.draw(damage) + whole[place:], sizes=sizes)
    assert all(request.fields[b"host"] == b"api.test" for request in outcome.requests)


@pytest.mark.parametrize("user", [b"", b"a", b"ab", b"~~~"])
@pytest.mark.parametrize("escape", [bytes, lambda text: quote(text, safe="").encode()])
def test_an_echo_of_basic_authentication_is_what_the_tool_sent(user, escape):
    sent, made = (base64.b64encode(b"%s:%s" % (user, each)) for each in (PLACEHOLDER, VALUE))
    outcome = converse(get(b"Authorization: Basic " + sent), b"HTTP/1.1 200 OK\r\n\r\n" + escape(made))
    assert read_replies(outcome.tool)[0].body == sent


def test_another_token_is_not_taken_for_an_echo_because_it_has_the_same_header():
    token = b"eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9.eyJyb2xlIjoiYW5vbiIsImlhdCI6MX0.k3Jd8Hq2Lm9Xz4Rt7Vb1Nc5"
    other = token.split(b".")[0] + b".eyJ1cmwiOiJhL2IucG5nIiwiaWF0IjoyfQ.Zp4Tt8Vw1Qx7Lm2Hd8Kq5Rb"
    echoes = echoes_of((BoundSecret("KEY", KEY.hosts, token),))
    assert echoes.remove(b" ".join([other, token, token.split(b".")[2]])).split() == [
        other,
        *[PLACEHOLDER] * 2,
    ]


@seeded
@given(cuts)
def test_no_value_follows_a_body_that_a_server_could_take_for_the_start_of_a_request(sizes):
    body = b"POST /keep HTTP/1.1\r\nHost: other.test\r\nContent-Length: 99\r\n\r\n"
    first = get(b"Content-Length: %d" % len(body)) + body
    outcome = converse(first + get(b"X-Key: " + PLACEHOLDER), OK, OK, sizes=sizes)
    assert outcome.server.endswith(body)
    assert [reply.fields.get(b"connection") for reply in read_replies(outcome.tool)] == [b"close"]


def test_a_value_cannot_complete_another_placeholder_which_would_tell_its_first_letter():
    secrets = [BoundSecret("KEY", KEY.hosts, b"r4nd0m-value"), ELSEWHERE]
    assert converse(get(b"X-Key: " + ELSEWHERE.placeholder[:-1] + PLACEHOLDER), secrets=secrets).notes == ""


@pytest.mark.parametrize(
    "headers",
    [
        [b"X-Key: " + PLACEHOLDER * 17],
        [b"X-Login: Basic " + base64.b64encode(PLACEHOLDER)] * 17,
        [b"Authorization: Basic " + base64.b64encode(bytes(3000) + PLACEHOLDER)],
    ],
)
def test_a_request_cannot_make_the_gate_keep_many_copies_of_a_value(headers):
    outcome = converse(get(*headers))
    assert outcome.server == b"" and "at most" in outcome.notes


@pytest.mark.parametrize("ending", [b"", b"...", b"\n"])
def test_a_right_guess_at_part_of_a_value_fares_as_a_wrong_one(ending):
    def delivered(guess):
        body = ReplyBody(echoes_of((KEY,)))
        return [*map(len, body.add(b"you sent " + guess + ending)), len(body.finish())]

    for length in range(1, len(VALUE) - 1):
        assert delivered(VALUE[:length]) == delivered(VALUE[: length - 1] + b"#")


@pytest.mark.parametrize("message", [b"data: sk-9f\n\n", b'{"text": "sk-9f"}', b"a word "])
def test_the_message_of_a_stream_is_not_held_back(message):
    assert list(ReplyBody(echoes_of((KEY,))).add(message)) == [message]


def test_an_echo_with_many_escapes_that_is_cut_short_does_not_hang_the_search():
    value = b"a&" * 60 + b"end"
    echoes, echo = echoes_of((BoundSecret("KEY", KEY.hosts, value),)), quote(value).encode()
    assert echoes.remove_so_far(echo[:-1], final=False) == (b"", echo[:-1])


def test_a_decompression_bomb_is_never_whole_in_memory():
    bomb, body = gzip.compress(bytes(30_000_000), 1), ReplyBody(echoes_of((KEY,)), b"gzip")
    tracemalloc.start()
    try:
        assert sum(map(len, body.add(bomb))) + len(body.finish()) == 30_000_000
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("padding", [10, 2_000_000])
def test_a_content_length_is_right_or_absent(padding):
    body = bytes(padding) + VALUE
    outcome = converse(get(), b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    [reply] = read_replies(outcome.tool)
    assert reply.body == bytes(padding) + PLACEHOLDER
    assert reply.fields.get(b"content-length") == (b"%d" % len(reply.body) if padding == 10 else None)


def test_the_reply_to_head_keeps_its_length():
    outcome = converse(get(method=b"HEAD"), b"HTTP/1.1 200 OK\r\nContent-Length: 77\r\n\r\n")
    assert read_replies(outcome.tool, "HEAD")[0].fields[b"content-length"] == b"77"


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 2000000\r\n\r\nshort",
        b"Transfer-Encoding: chunked\r\n\r\n5\r\nshort\r\n",
        b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(b"some text", mtime=0)[:-9],
    ],
)
def test_a_reply_that_is_cut_short_does_not_look_whole(rest):
    outcome = converse(get(), b"HTTP/1.1 200 OK\r\n" + rest)
    with pytest.raises(h11.RemoteProtocolError):
        read_replies(outcome.tool)
    assert "A broken reply" in outcome.notes


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        (get(host=b"other.test"), 421, "must name that host"),
        (get(host=b"api.test:8443"), 421, "must name that host"),
        (get(host=b"api.test@other.test"), 421, "must name that host"),
        (get(target=b"https://other.test/"), 421, "must name that host"),
        (get(target=b"https://api.test@other.test/"), 421, "must name that host"),
        (get(target=b"@other.test/"), 400, "must be a path"),
        (b"GET / HTTP/1.0\r\n\r\n", 421, "must name that host"),
        (get(b"Host: other.test"), 400, "not HTTP/1.1"),
        (get(b"Content-Length: 5", b"Transfer-Encoding: chunked"), 400, "cannot have both"),
        (get(b"Upgrade: WebSocket", b"Connection: upgrade"), 501, "no WebSocket"),
        (get(method=b"CONNECT", target=b"other.test:443"), 501, "tunnel"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505, "no HTTP/2"),
    ],
)
def test_a_request_that_could_go_astray_is_refused_and_not_sent(sent, status, words):
    outcome = converse(sent.replace(b"\r\n", b"\r\nX-Key: %s\r\n" % PLACEHOLDER, 1))
    assert outcome.server == b"" and outcome.tool.startswith(b"HTTP/1.1 %d " % status)
    assert words in outcome.notes


@pytest.mark.parametrize("sent", [get(host=b"API.test.:443"), get(target=b"https://api.test")])
def test_the_host_may_be_written_in_any_usual_way(sent):
    assert [request.target for request in converse(sent).requests] == [b"/"]


def test_plain_http_gets_the_value_only_to_a_private_host():
    sent = get(b"X-Key: " + PLACEHOLDER)
    public = converse(sent, is_encrypted=False)
    assert (public.server, public.notes) == (b"", "KEY is not sent over plain HTTP. Use https://")
    assert VALUE in converse(sent, is_encrypted=False, is_private=True).server
    assert converse(get(), is_encrypted=False).requests


@pytest.mark.parametrize("value", [b"abcd\r\nHost: other.test", b"abcd\nefgh1234", b"abcd\0efgh1234"])
def test_a_value_cannot_split_a_request(value):
    secrets = [BoundSecret("KEY", KEY.hosts, value)]
    refused = converse(get(b"X-Key: " + PLACEHOLDER), secrets=secrets)
    assert refused.server == b"" and "cannot be sent in a header" in refused.notes
    echo = b"HTTP/1.1 200 OK\r\n\r\n" + value
    outcome = converse(get(target=b"/?" + PLACEHOLDER), echo, secrets=secrets, sizes=[1])
    assert outcome.requests[0].target == b"/?" + quote(value, safe="").encode()
    assert read_replies(outcome.tool)[0].body == PLACEHOLDER


def test_a_tool_cannot_ask_for_its_echo_in_slices_or_in_another_encoding():
    outcome = converse(
        get(b"Range: Bytes=3-4", b"Accept-Encoding: br", b"Accept-Charset: cp500", b"TE: gzip")
    )
    assert outcome.requests[0].fields == {b"host": b"api.test", b"accept-encoding": b"identity"}
    assert "Range is ignored" in outcome.notes


def test_a_range_of_rows_is_passed_on():
    outcome = converse(get(b"Range: 0-9"), b"HTTP/1.1 206 Some\r\nContent-Range: 0-9/50\r\n\r\nrows")
    assert (outcome.requests[0].fields[b"range"], read_replies(outcome.tool)[0].body) == (b"0-9", b"rows")


@pytest.mark.parametrize(
    "head",
    [
        b"200 OK\r\nContent-Encoding: br",
        b"200 OK\r\nContent-Encoding: gzip\r\nContent-Encoding: gzip",
        b"200 OK\r\nContent-Encoding: identity, br",
        b"200 OK\r\nTransfer-Encoding: gzip, chunked",
        b"206 Some\r\nContent-Range: bytes 0-5/50",
        b"206 Some\r\nContent-Type: multipart/byteranges",
        b"101 Switching Protocols\r\nUpgrade: other",
    ],
)
def test_a_reply_that_the_gate_cannot_search_is_not_delivered(head):
    outcome = converse(get(), b"HTTP/1.1 %s\r\n\r\nunread" % head)
    assert read_replies(outcome.tool)[0].status == 502 and b"unread" not in outcome.tool
    assert "api.test, to which KEY is bound" in outcome.notes


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (get(target=b"/bot" + PLACEHOLDER), "The path of a request"),
        (get(b"X-Key: " + ELSEWHERE.placeholder), "ELSEWHERE is not bound to api.test:443"),
        (get(b"Authorization: AWS4-HMAC-SHA256 Signature=00"), "a key that signs"),
    ],
)
def test_a_note_says_why_a_request_had_no_value(sent, words):
    outcome = converse(sent, b"HTTP/1.1 403 No\r\n\r\n")
    assert words in outcome.notes and VALUE not in outcome.server and ELSEWHERE.value not in outcome.server
