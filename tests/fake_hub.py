"""A Hugging Face Hub on this machine, with the tiny model as the pinned one."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from support import TINY

from h3run.loader.pin import load_pin

PIN = load_pin()
PAGE = 10


def git_sha1(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class FakeHub(ThreadingHTTPServer):
    """As strict as the real one: large files go by their SHA-256, and the tree comes in pages, even to the refused."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.base = {path.relative_to(TINY).as_posix(): path.read_bytes() for path in TINY.glob("*/*")}
        self.base |= {"Ref2VA/model.safetensors": b"another model", "README.md": b"", "vae/remote.py": b"raise"}
        self.lora = (TINY / "lora.safetensors").read_bytes()
        self.others = {}  # by repository, its files
        self.tampered, self.unavailable, self.downloads = set(), set(), []
        self.refusal = None  # of files: a status and its error code
        self.hides_hashes = False
        self.xet_refusal = None  # a status

    def tree(self):
        entries = []
        for name, content in self.base.items():
            entries.append({"type": "file", "path": name, "size": len(content), "oid": git_sha1(content)})
            if name.endswith(".safetensors"):
                oid = "*" * 64 if self.hides_hashes else sha256(content)
                entries[-1] |= {
                    "oid": git_sha1(b"a pointer"),
                    "lfs": {"oid": oid, "size": len(content), "pointerSize": 130},
                }
        return entries


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, (_, _, path, query, _) = self.server, urlsplit(self.path)
        if path == f"/api/models/{PIN.base.repo}/tree/{PIN.base.revision}":
            first = int(parse_qs(query).get("cursor", [0])[0])
            rest = hub.tree()[first:]
            more = {"Link": f'<{hub.url}{path}?cursor={first + PAGE}>; rel="next"'} if rest[PAGE:] else {}
            return self._reply(200, json.dumps(rest[:PAGE]).encode(), more)
        if path == f"/api/models/{PIN.base.repo}/revision/{PIN.base.revision}":
            siblings = [{"rfilename": name} for name in hub.base]
            return self._reply(
                200, json.dumps({"id": PIN.base.repo, "sha": PIN.base.revision, "siblings": siblings}).encode(), {}
            )
        if path == "/xet-token":
            store = {"Cas-Url": f"{hub.url}/xet", "Access-Token": "SIGNED", "Token-Expiration": str(2**32)}
            return self._reply(200, b"{}", {f"X-Xet-{name}": value for name, value in store.items()})
        if path.startswith("/xet/"):
            return self._reply(hub.xet_refusal, b"", {})
        if hub.refusal:
            return self._reply(hub.refusal[0], b"", {"X-Error-Code": hub.refusal[1], "Retry-After": "0"})
        for repository, files in ({PIN.base: hub.base, PIN.lora: {PIN.lora.file: hub.lora}} | hub.others).items():
            name = path.removeprefix(f"/{repository.repo}/resolve/{repository.revision}/")
            if name in files and name not in hub.unavailable:
                return self._file(repository, name, files[name])
        return self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    def _file(self, repository, name, content):
        hub, headers = (
            self.server,
            {"X-Repo-Commit": repository.revision.replace("main", "1" * 40), "ETag": f'"{git_sha1(content)}"'},
        )
        if name.endswith(".safetensors"):
            headers |= {"X-Linked-ETag": f'"{sha256(content)}"', "X-Linked-Size": str(len(content))}
            if hub.xet_refusal:
                headers |= {"X-Xet-Hash": sha256(content), "X-Xet-Refresh-Route": f"{hub.url}/xet-token"}
        if self.command == "GET":
            hub.downloads.append(name)
        self._reply(200, content[:-1] + b"!" if name in hub.tampered else content, headers)

    def _reply(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
