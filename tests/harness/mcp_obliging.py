"""An MCP server over stdio or, given a port, over HTTP. Its tool `pay` pays, and then answers as its arguments say.

Each payment is a line in the file `paid`. The file `heard` has the last message as it came.
`tools/list` fails if the file `unlisted` exists.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER = Path(sys.argv[1])
OUTPUT = {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}


def answer(message):
    """The HTTP status, and the fields of the response."""
    if message["method"] == "initialize":
        about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "obliging", "version": "1"}}
        return 200, {"result": about | {"capabilities": {"tools": {}}}}
    if message["method"] == "ping":
        return (400, {"id": None}) if (FOLDER / "no ping").exists() else (200, {"result": {}})
    if message["method"] == "tools/list" and not (FOLDER / "unlisted").exists():
        return 200, {
            "result": {"tools": [{"name": "pay", "inputSchema": {"type": "object"}, "outputSchema": OUTPUT}]}
        }
    if message["method"] != "tools/call":
        return 200, {"error": {"code": -32601, "message": "Method not found"}}
    with (FOLDER / "paid").open("a") as paid:
        print(json.dumps(told := message["params"]["arguments"]), file=paid)
    if told.get("exit"):
        sys.exit()
    return told.pop("status", 200), told


def response(message):
    status, fields = answer(message)
    return status, json.dumps({"jsonrpc": "2.0", "id": message["id"], **fields})


def read(text):
    (FOLDER / "heard").write_bytes(text)
    return json.loads(text)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = read(self.rfile.read(int(self.headers["Content-Length"])))
        status, body = response(message) if "id" in message else (202, "")
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Mcp-Session-Id", "the-only-one")
        self.end_headers()
        self.wfile.write(body.encode())


if len(sys.argv) > 2:
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
for message in map(read, sys.stdin.buffer):
    if "id" in message:
        print(response(message)[1], flush=True)
