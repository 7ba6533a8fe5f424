"""A Hugging Face hub on loopback that holds one model, and misbehaves on request."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

MODEL = "org/model"
PAGE = 4


class Seen(NamedTuple):
    path: str
    authorization: str | None
    range: str | None


def blob_hash(name, content):
    if name.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self, files, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files = files
        self.commit = "c" * 40
        self.seen = []
        self.token = None  # which every request must bring
        self.storage = None  # another hub, to which weights are redirected
        self.refusal = None  # the status and error code of every answer
        self.limits = []  # the headers of a 429, or None, for each of the next requests
        self.others = []  # the ids that a search finds
        self.ranges = True
        self.cut_after = None  # bytes of each answer, after which the connection drops
        self.served = {}  # contents that differ from what is listed
        self.hashes = {}  # listed in place of the true ones
        self.sizes = {}  # likewise
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def downloads(self):
        return sorted(seen.path.split("/", 5)[5] for seen in self.seen if "/resolve/" in seen.path)

    def entry(self, name):
        content = self.files[name]
        blob = {"oid": self.hashes.get(name, blob_hash(name, content)), "size": self.sizes.get(name, len(content))}
        pointer = {"oid": "0" * 40, "lfs": blob | {"pointerSize": 134}} if name.endswith(".safetensors") else {}
        return {"type": "file", "path": name} | blob | pointer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None, cut_after=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:cut_after])

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.seen.append(Seen(unquote(url.path), self.headers["Authorization"], self.headers["Range"]))
        if hub.refusal:
            self.answer(hub.refusal[0], headers={"X-Error-Code": hub.refusal[1]})
        elif hub.limits and (limit := hub.limits.pop(0)):
            self.answer(429, b"Too many", limit)
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.answer(401)
        elif url.path == "/api/models":
            self.search(**{name: value for name, (value,) in parse_qs(url.query).items()})
        elif re.fullmatch(f"/api/models/{MODEL}/revision/(main|refs%2Fpr%2F1|{hub.commit})", url.path):
            self.answer(200, json.dumps({"sha": hub.commit}).encode())
        elif url.path == f"/api/models/{MODEL}/tree/{hub.commit}":
            self.list_files(int(parse_qs(url.query).get("cursor", [0])[0]))
        elif url.path.startswith(f"/{MODEL}/resolve/{hub.commit}/"):
            self.send_file(unquote(url.path.split("/", 5)[5]))
        else:
            self.answer(404)

    def search(self, limit, author="", search="", **_):
        ids = [name for name in [MODEL, *self.server.others] if author in ("", name.split("/")[0]) and search in name]
        self.answer(200, json.dumps([{"id": name} for name in ids[: int(limit)]]).encode())

    def list_files(self, start):
        hub = self.server
        entries = [{"type": "directory", "path": "onnx"}, *map(hub.entry, hub.files)]
        link = f'<{hub.url}{urlsplit(self.path).path}?recursive=true&cursor={start + PAGE}>; rel="next"'
        headers = {"Link": link} if start + PAGE < len(entries) else {}
        self.answer(200, json.dumps(entries[start : start + PAGE]).encode(), headers)

    def send_file(self, name):
        hub = self.server
        content = hub.served.get(name, hub.files[name])
        if hub.storage and name.endswith(".safetensors"):
            self.answer(302, b"Found", {"Location": hub.storage.url + self.path})
        elif hub.ranges and self.headers["Range"]:
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            content_range = f"bytes {start}-{len(content) - 1}/{len(content)}"
            self.answer(206, content[start:], {"Content-Range": content_range}, hub.cut_after)
        else:
            self.answer(200, content, cut_after=hub.cut_after)
