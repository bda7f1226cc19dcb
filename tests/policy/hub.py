"""A stand-in for the Hugging Face Hub on loopback. It has as much of the HTTP API as `huggingface_hub` uses here."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

TOKEN = "hf_a_token_for_the_stand_in"


def digest(content):
    return hashlib.sha256(content).hexdigest()


@dataclass
class Repository:
    private: bool = False
    files: dict[str, bytes] = field(default_factory=dict)

    @property
    def commit(self):
        return digest(b"".join(self.files.values()))[:40]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.repositories = {}
        self.large_files = {}  # By their hashes. Like the real Hub, it takes binary files apart from the commit.
        self.received = b""  # The path and the body of every request.
        self.fault = None  # It is called with the content of each download, and returns what is sent.


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received += self.path.encode() + self.body
        self.is_owner = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.command == "POST" and not self.is_owner:
            return self.reply({"error": "Invalid username or password."}, 401)
        routes = {
            r"/api/repos/create": self.create,
            r"/api/validate-yaml": self.validate_card,
            r"/api/models/([^/]+/[^/]+)": self.describe,
            r"/api/models/(.+)/preupload/main": self.choose_modes,
            r"/.+\.git/info/lfs/objects/batch": self.offer_uploads,
            r"/large/(\w+)": self.store_large_file,
            r"/api/models/(.+)/commit/main": self.commit,
            r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)": self.download,
        }
        for pattern, respond in routes.items():
            match = re.fullmatch(pattern, self.path.partition("?")[0])
            if match:
                return respond(*match.groups())
        return self.reply({"error": f"the stand-in has no {self.path}"}, 400)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.server.repositories else 200
        is_private = bool(asked.get("private")) or asked.get("visibility") == "private"
        self.server.repositories.setdefault(name, Repository(is_private))
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def validate_card(self):
        yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        self.reply({})

    def describe(self, name):
        repository = self.find(name)
        if repository:
            self.reply({"id": name, "private": repository.private, "sha": repository.commit})

    def choose_modes(self, _name):
        files = []
        for file in json.loads(self.body)["files"]:
            mode = "regular" if file["path"].endswith(".md") else "lfs"
            files.append({"path": file["path"], "uploadMode": mode, "shouldIgnore": False})
        self.reply({"files": files})

    def offer_uploads(self):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.url}/large/{item['oid']}"}}
        self.reply({"objects": objects})

    def store_large_file(self, _hash):
        self.server.large_files[digest(self.body)] = self.body
        self.reply({})

    def commit(self, name):
        repository = self.server.repositories[name]
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                repository.files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                repository.files[value["path"]] = self.server.large_files[value["oid"]]
            elif line["key"] == "deletedFile":
                del repository.files[value["path"]]
        commit = repository.commit
        self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit})

    def download(self, name, revision, path):
        repository = self.find(name)
        if repository is None:
            return None
        if revision not in ("main", repository.commit):
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if path not in repository.files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})

        content = repository.files[path]
        headers = {"X-Repo-Commit": repository.commit, "ETag": f'"{digest(content)}"', "Content-Length": len(content)}
        if self.server.fault and self.command == "GET":
            content = self.server.fault(content)
        return self.send(content, 200, headers)

    def find(self, name):
        """Return a repository that the caller may see, or else refuse the request."""
        repository = self.server.repositories.get(name)
        if repository is None or (repository.private and not self.is_owner):
            return self.reply({}, 404 if self.is_owner else 401, {"X-Error-Code": "RepoNotFound"})
        return repository

    def reply(self, record, status=200, headers=None):
        content = json.dumps(record).encode()
        self.send(content, status, {"Content-Length": len(content)} | (headers or {}))

    def send(self, content, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
