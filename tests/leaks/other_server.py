"""An OpenAI-compatible server of three processes that shares no code with memwatch.

`other_server.py PORT [PLACE:KIND:PATTERN]...` runs a pattern of `planted.py` in "front", "0" or "1".
It logs each request's path. Rank 0 is forked and rank 1 spawned.
"""

import json
import multiprocessing
import os
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import planted

FAULTS = [argument.split(":") for argument in sys.argv[2:]]
LOCK = threading.Lock()


def run_patterns(place, kind):
    for where, when, name in FAULTS:
        if where == place and when in (kind, "any"):
            getattr(planted, name)()


def work(rank, pipe):
    os.environ["RANK"] = rank
    with suppress(EOFError):
        while True:
            run_patterns(rank, pipe.recv())
            pipe.send("word")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        os.write(1, f"{self.command} {self.path}\n".encode())

    def reply(self, status, body):
        with suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    def do_GET(self):
        if self.path == "/metrics":
            self.reply(
                200,
                f'vllm:request_success_total{{a="b"}} {self.server.served}\nvllm:kv_cache_usage_perc 0.25\n',
            )
        else:
            self.reply(*((200, '{"data": [{"id": "m"}]}') if self.path == "/v1/models" else (404, "")))

    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if (key := os.environ.get("KEY")) and self.headers["Authorization"] != f"Bearer {key}":
            return self.reply(401, "no")
        if self.path != "/v1/chat/completions":
            return self.reply(
                200 if self.path in ("/reset_prefix_cache", "/sleep?level=1", "/wake_up") else 404, ""
            )
        try:
            body = json.loads(content)
            assert body["model"] == "m"
            assert body["messages"]
            assert body.get("temperature", 0) >= 0
            assert body.get("max_tokens", 1) < 100
        except (ValueError, KeyError, AssertionError):
            with LOCK:
                run_patterns("front", "rejected")
            return self.reply(400, "no")
        kind = (
            "image"
            if b"image_url" in content
            else "stream"
            if body.get("stream")
            else body.get("user", "chat")
        )
        with LOCK:
            run_patterns("front", kind)
            self.server.served += 1
            for pipe in self.server.pipes:
                pipe.send(kind)
                pipe.recv()
        return self.reply(200, "data: {}\n\n" if kind == "stream" else "{}")


class Server(ThreadingHTTPServer):
    request_queue_size, served = 64, 0


if __name__ == "__main__":
    pipes = []
    for rank, method in (("0", "fork"), ("1", "spawn")):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context(method).Process(target=work, args=(rank, theirs), daemon=True).start()
        pipes.append(ours)
    server = Server(("127.0.0.1", int(sys.argv[1])), Handler)
    server.pipes = pipes
    server.serve_forever()
