"""Answers just enough of wandb's protocol for its real client to log a run."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data)
        is_stream = self.path.endswith("file_stream")
        reply = self.take_stream(request) if is_stream else {"data": self.answer(request)}
        body = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def take_stream(self, request):
        run = self.server.runs[self.path.split("/")[-2]]
        run["history"] += request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        if "exitcode" in request:
            run["exitcode"] = request["exitcode"]
        return {}

    def answer(self, request):
        given = request.get("variables") or {}
        if "upsertBucket" in request["query"]:
            new = {"name": given.get("displayName"), "history": []}
            run = self.server.runs.setdefault(given["name"], new)
            project = {"name": "xla_magic", "entity": {"name": "team"}}
            bucket = {"id": "1", "name": given["name"], "displayName": run["name"]}
            return {"upsertBucket": {"bucket": {**bucket, "project": project}}}
        if "createRunFiles" in request["query"]:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        viewer = {"id": "1", "entity": "team", "username": "me", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}

    def log_message(self, *_):
        pass


def start():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.runs = {}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
