"""A loopback stand-in for a raw completion server."""

import json
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.formats import pieces

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)


class CompletionServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.expect()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def expect(self, *replies, template=CHATML):
        """A reply is a text, a `(text, finish_reason)`, or an HTTP status."""
        self.replies, self.template, self.requests = deque(replies), template, []

    @property
    def prompts(self):
        return [request["prompt"] for request in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        known = self.path.startswith("/props") and self.server.template
        self._send(200 if known else 404, json.dumps({"chat_template": self.server.template}))

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        reply = (
            self.server.replies.popleft() if self.path == "/v1/completions" and self.server.replies else 400
        )
        if isinstance(reply, int):
            return self._send(reply, json.dumps({"error": {"message": "The server declines."}}))
        text, reason = (reply, "stop") if isinstance(reply, str) else reply
        chunks = [{"choices": [{"text": piece, "finish_reason": None}]} for piece in pieces(text, 3)]
        chunks.append({"choices": [{"text": "", "finish_reason": reason}]})
        chunks.append({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5}})
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        return self._send(200, events + "data: [DONE]\n\n", "text/event-stream")

    def _send(self, status, body, content_type="application/json"):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
