"""A mock of Google Cloud Storage's JSON API, as far as gcsfs needs it for a checkpoint."""

import email
import http.server
import json
import re
import socket
import threading
import urllib.parse


class Bucket(http.server.ThreadingHTTPServer):
    def __init__(self):
        names = [name for _, name in socket.if_nameindex()]
        assert not any(name.startswith(("eth", "en", "wl")) for name in names), "It has a way out."
        assert len(open("/proc/net/route").readlines()) <= 1, "It has a route out."  # noqa: SIM115
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.uploads = {}
        self.faults = []
        """Each is a pattern of a method and a name, a status, and how many requests get it."""
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = urllib.parse.unquote(url.path.partition("/o/")[2])
        if query.get("uploadType") == "multipart":
            head = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            about, content = email.message_from_bytes(head + body).get_payload()
            name = json.loads(about.get_payload())["name"]
            body = content.get_payload(decode=True)
        elif "upload_id" in query:
            name = query["upload_id"]
        elif "uploadType" in query:
            name = json.loads(body)["name"]
            location = f"{self.server.url}/upload?upload_id={urllib.parse.quote(name)}"
            return self.reply({}, Location=location)
        for fault in self.server.faults:
            if fault[2] and re.search(fault[0], f"{self.command} {name}"):
                fault[2] -= 1
                return self.reply({"error": {"code": fault[1], "message": "Planted"}}, fault[1])
        return self.answer(url.path, query, name, body)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, path, query, name, body):
        objects = self.server.objects
        if path.startswith("/batch"):
            for quoted in re.findall(r"DELETE \S+/o/(\S+)", body.decode()):
                objects.pop(urllib.parse.unquote(quoted), None)
            parts = "--b\nHTTP/1.1 204 No Content\n" * body.count(b"DELETE ")
            return self.reply(
                f"{parts}--b--".encode(), **{"Content-Type": "multipart/mixed; boundary=b"}
            )
        if path.startswith("/upload"):
            objects[name] = body
            return self.reply(self.about(name))
        if "/rewriteTo/" in name or "/moveTo/" in name:
            source, target = re.split("/rewriteTo/b/[^/]+/o/|/moveTo/o/", name)
            objects[target] = objects.pop(source) if "/moveTo/" in name else objects[source]
            return self.reply({"done": True, "resource": self.about(target), **self.about(target)})
        if not name:
            return self.reply(self.listing(query.get("prefix", ""), query.get("delimiter")))
        if name not in objects:
            return self.reply({"error": {"code": 404, "message": "No such object"}}, 404)
        if self.command == "DELETE":
            del objects[name]
            return self.reply(b"", 204)
        if query.get("alt") != "media":
            return self.reply(self.about(name))
        start, end = re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
        return self.reply(objects[name][int(start) : int(end) + 1 if end else None])

    def listing(self, prefix, delimiter):
        rests = [
            name[len(prefix) :] for name in list(self.server.objects) if name.startswith(prefix)
        ]
        nested = [rest for rest in rests if delimiter and "/" in rest]
        return {
            "kind": "storage#objects",
            "items": [self.about(prefix + rest) for rest in rests if rest not in nested],
            "prefixes": sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in nested}),
        }

    def about(self, name):
        size = str(len(self.server.objects.get(name, b"")))
        return {"kind": "storage#object", "bucket": "bucket", "name": name, "size": size}

    def reply(self, content, status=200, **headers):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(data)
