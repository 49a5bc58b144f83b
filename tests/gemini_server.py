"""A loopback mock of the Gemini API, for tests with the real `google-genai` client."""

import base64
import contextlib
import io
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image, PngImagePlugin

KEY = "made-up-key-0123456789"
REFUSALS = {
    "it answered in words: I cannot.": {"candidates": [{"content": {"parts": [{"text": "I cannot."}]}}]},
    "it stopped: IMAGE_SAFETY": {"candidates": [{"finishReason": "IMAGE_SAFETY"}]},
    "the prompt was blocked: PROHIBITED_CONTENT": {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}},
    "the response was empty": {},
}


@dataclass(frozen=True)
class RecordedRequest:
    number: int
    model: str
    key: str
    prompt: str
    picture: bytes | None
    config: dict


def make_png(seed, note=""):
    """Return a PNG that is unique to `seed`. Its metadata stores the prompt, as some real editors do."""
    blocks = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    (png_info := PngImagePlugin.PngInfo()).add_text("prompt", note)
    Image.fromarray(blocks).resize((96, 96), Image.Resampling.NEAREST).save(
        file := io.BytesIO(), "png", pnginfo=png_info
    )
    return file.getvalue()


def make_inline_part(content, **extra_fields):
    return {"inlineData": {"mimeType": "image/png", "data": base64.b64encode(content).decode()}, **extra_fields}


def make_response(*parts):
    return 200, {"candidates": [{"content": {"role": "model", "parts": list(parts)}, "finishReason": "STOP"}]}


def make_image_response(request):
    return make_response(
        make_inline_part(make_png(request.number, request.prompt)), make_inline_part(make_png(10**6), thought=True)
    )


def make_error(code, status, message):
    return code, {"error": {"code": code, "status": status, "message": message}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        *image_parts, text = body["contents"][0]["parts"]
        image = base64.urlsafe_b64decode(image_parts[0]["inlineData"]["data"]) if image_parts else None
        assert self.path.startswith("/v1beta/")
        model = self.path.rpartition("/")[2].removesuffix(":generateContent")
        with self.server.lock:
            fields = model, self.headers["x-goog-api-key"], text["text"], image, body["generationConfig"]
            self.server.seen.append(request := RecordedRequest(len(self.server.seen), *fields))
        status, response_body = self.server.respond(request)
        if status:
            with contextlib.suppress(ConnectionError):  # the client may have been killed
                self.send_response_only(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Location", self.path)
                self.end_headers()
                self.wfile.write(
                    (response_body if isinstance(response_body, str) else json.dumps(response_body)).encode()
                )


@contextlib.contextmanager
def serve_gemini(monkeypatch):
    """A server whose `respond(request)` returns a status and a body. A status of 0 drops the connection."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.lock, server.respond = [], threading.Lock(), make_image_response
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("GEMINI_API_KEY", KEY)
        monkeypatch.delenv("GOOGLE_API_KEY", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
