"""A Hugging Face Hub on this machine, with the tiny model as the pinned one."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from support import TINY

from h3run.loader.pin import load_pin

PIN = load_pin()


def git_sha1(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.base = {path.relative_to(TINY).as_posix(): path.read_bytes() for path in TINY.glob("*/*")}
        self.base |= {"FL2VA/model.safetensors": b"another layout", "README.md": b"", "vae/remote.py": b"raise"}
        self.lora = (TINY / "lora.safetensors").read_bytes()
        self.tampered, self.unavailable, self.downloads = set(), set(), []
        self.refusal = None  # a status and its error code

    def tree(self):
        return [
            {"type": "file", "path": name, "size": len(content), "oid": git_sha1(content)}
            | (
                {"lfs": {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}}
                if name.endswith(".safetensors")
                else {}
            )
            for name, content in self.base.items()
        ]


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.refusal:
            return self._reply(hub.refusal[0], b"", {"X-Error-Code": hub.refusal[1]})
        if path == f"/api/models/{PIN.base.repo}/tree/{PIN.base.revision}":
            return self._reply(200, json.dumps(hub.tree()).encode(), {})
        for repository, files in ((PIN.base, hub.base), (PIN.lora, {PIN.lora.file: hub.lora})):
            name = path.removeprefix(f"/{repository.repo}/resolve/{repository.revision}/")
            if name in files and name not in hub.unavailable:
                content = files[name]
                hub.downloads += [name] * (self.command == "GET")
                headers = {"X-Repo-Commit": repository.revision, "ETag": f'"{git_sha1(content)}"'}
                return self._reply(200, content[:-1] + b"!" if name in hub.tampered else content, headers)
        return self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    def _reply(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
