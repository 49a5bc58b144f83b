"""A loopback mock of an OpenAI-compatible server."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import vicl
from vicl.engines import openai_engine
from vicl.engines.models import resolve_model


def make_completion(content="{2}", ending="stop", usage=None, **message):
    return {"choices": [{"message": {"content": content, **message}, "finish_reason": ending}], "usage": usage}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.seen.append((self.headers["Authorization"], body))
            request_index = len(self.server.seen) - 1
        status, response_body = self.server.respond(request_index, body)
        if status:
            self.send_response_only(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write((response_body if isinstance(response_body, str) else json.dumps(response_body)).encode())


@contextlib.contextmanager
def serve_completions():
    """A server whose `respond(request_index, body)` returns a status and a body. A status of 0 drops the connection.

    Its `options` turn the canary requests off, so that tests can count requests.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.lock, server.respond = [], threading.Lock(), lambda *_: (200, make_completion())
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.options = {"base_url": server.url, "retries": 0, "concurrency": 1, "check_model": False}

        def load_engine(name="m", **options):
            return openai_engine.load(resolve_model(name, "openai", options=server.options | options))

        server.engine = load_engine
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def list_image_urls(body):
    content_items = [item for message in body["messages"] if message["role"] == "user" for item in message["content"]]
    return [item["image_url"]["url"] for item in content_items if item["type"] == "image_url"]


def evaluate_served_model(mock, data, name="m", options=None, **job):
    job = {"shots": [0, 2], "contexts": 2, "progress": False} | job
    return vicl.evaluate(name, data, engine="openai", engine_options=mock.options | (options or {}), **job)
