"""An OpenAI-compatible server on loopback whose answers, and faults, a test writes."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

HANG_UP = object()


def completion(text, finish_reason="stop", model="served-1", **more):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    usage = {"prompt_tokens": 11, "completion_tokens": len(text or "")}
    return 200, {"model": model, "choices": [choice], "usage": usage} | more


def refusal(status, message="no", **headers):
    return status, {"error": {"message": message}}, {k.replace("_", "-"): v for k, v in headers.items()}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
        request = SimpleNamespace(
            path=self.path, headers=self.headers, body=body, text=text, at=time.monotonic()
        )
        self.server.requests.append(request)
        answer = self.server.answer(request)
        if answer is HANG_UP:
            return
        status, content, *headers = completion(answer) if isinstance(answer, str) else answer
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in dict(*headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def scripted_endpoint(answer):
    """`answer(request)` gives text, `completion(...)`, `refusal(...)` or HANG_UP. It can be replaced."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests = answer, []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
