"""A Hugging Face hub on localhost, which serves one model and takes uploads."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "a" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.failing, self.dropping = Path(folder), set(), set()
        self.private, self.uploaded, self.asked = {}, {}, []
        self.held, self.deleted = [], set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self):
        """For a process that is to use this hub and nothing else."""
        hub = {
            "HF_ENDPOINT": self.url,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "10",  # a huge value, inherited from the caller, overflows in the HTTP client
            "HF_HOME": str(Path("hf").absolute()),
            "HF_TOKEN": "hf_mock",
        }
        return hub | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}


class _Handler(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content_Length": len(body), "X_Repo_Commit": COMMIT} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:9] if self.path.rpartition("/")[2] in self.server.dropping else body)

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(path)
        name, repository = path.rpartition("/")[2], path.removeprefix("/api/models/")
        if repository in self.server.private:
            self.reply(200, {"id": repository, "private": self.server.private[repository]})
        elif "/tree/" in path:
            self.reply(200, [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in self.server.held])
        elif name in self.server.failing:
            self.reply(502)
        elif "/resolve/" in path and (file := self.server.folder / name).is_file():
            self.reply(200, file.read_bytes(), ETag=hashlib.sha256(file.read_bytes()).hexdigest())
        else:
            self.reply(404, X_Error_Code="EntryNotFound")

    do_HEAD = do_GET

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), self.server.url
        if self.path == "/api/repos/create":
            wanted = json.loads(body)
            name = f"{wanted['organization']}/{wanted['name']}"
            self.server.private.setdefault(name, wanted.get("private", wanted.get("visibility") == "private"))
            self.reply(200, {"url": f"{url}/{name}"})
        elif "/preupload/" in self.path:
            files = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
            self.reply(200, {"files": files})
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            lines = map(json.loads, body.splitlines())
            self.server.deleted = {line["value"]["path"] for line in lines if line["key"] == "deletedFile"}
            self.server.uploaded = {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.reply(200, {"commitUrl": f"{url}/me/model/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.reply(200, {})

    def log_message(self, *_):
        pass
