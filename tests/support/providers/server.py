import json
import select
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.providers import anthropic, chat, gemini, responses
from tests.support.providers.protocol import Raw, Rejected, Say, http_error

KEY = "loopback-key-0123456789"


def protocol_of(path):
    marks = {"enerateContent": gemini, "/messages": anthropic, "/responses": responses, "/chat/": chat}
    return next(protocol for mark, protocol in marks.items() if mark in path)


@dataclass
class Received:
    path: str
    headers: dict
    body: dict
    at: float

    @property
    def text(self):
        return json.dumps(self.body, ensure_ascii=False)

    @property
    def results(self):
        return protocol_of(self.path).results(self.body)


class ProviderServer:
    """Gives the replies that `expect` was handed, in order. One may be a function of the request."""

    def __init__(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.provider = self
        self._lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self.expect()

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    @property
    def env(self):
        """Points every provider at this server."""
        return {
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "ANTHROPIC_BASE_URL": self.url,
            **{f"{name}_BASE_URL": f"{self.url}/v1" for name in ("OPENAI", "OLLAMA", "VLLM", "LLAMACPP")},
            **{f"{name}_API_KEY": KEY for name in ("GOOGLE", "OPENAI", "ANTHROPIC")},
        }

    def expect(self, *replies):
        """Forget all that went before."""
        self.replies = deque(replies)
        self.requests = []
        self.rejections = []
        self.sent = []

    def answer(self, request):
        protocol = protocol_of(request.path)
        with self._lock:
            self.requests.append(request)
            try:
                protocol.check(request.path, request.body, self.sent)
                if not self.replies:
                    raise Rejected("The test expected no more requests.")
            except Rejected as rejection:
                self.rejections.append(str(rejection))
                return http_error(400, str(rejection), type="invalid_request_error"), Say()
            reply = self.replies.popleft()
        reply = reply(request) if callable(reply) else reply
        raw, say = (Raw(protocol.whole(reply)), reply) if isinstance(reply, Say) else (reply, Say())
        self.sent.append(raw.body if isinstance(raw.body, str) else json.dumps(raw.body))
        return raw, say


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        raw, say = self.server.provider.answer(Received(self.path, headers, body, time.monotonic()))
        if isinstance(raw.body, str):
            self._stream([raw.body], say)
        elif raw.status == 200 and (body.get("stream") or "streamGenerateContent" in self.path):
            self._stream(protocol_of(self.path).stream(raw.body), say)
        else:
            content = json.dumps(raw.body).encode()
            self._begin(
                raw.status,
                {"content-type": "application/json", "content-length": len(content), **raw.headers},
            )
            self.wfile.write(content)

    def _stream(self, events, say):
        self._begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for event in events:
            if say.cut_before and say.cut_before in event:
                break
            if say.hold_before and say.hold_before in event and not self._hold(say):
                self.close_connection = True
                return
            self.wfile.write(b"%x\r\n%b\r\n" % (len(event.encode()), event.encode()))
        self.wfile.write(b"0\r\n\r\n")

    def _hold(self, say):
        deadline = time.monotonic() + 120
        while not say.resume.is_set() and time.monotonic() < deadline:
            if select.select([self.connection], [], [], 0.02)[0]:
                say.hung_up.set()
                return False
        return True

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
