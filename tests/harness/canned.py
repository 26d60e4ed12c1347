"""A provider on loopback that gives one prepared response to every request, and the frames of Bedrock's streams."""

import json
import struct
from contextlib import asynccontextmanager
from types import SimpleNamespace
from zlib import crc32

from aiohttp import web

SSE = {"Content-Type": "text/event-stream"}
EVENT_STREAM = {"Content-Type": "application/vnd.amazon.eventstream"}
AWS = {
    "AWS_ACCESS_KEY_ID": "dummy-access-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@asynccontextmanager
async def canned(status=401, body=b"{}", headers=(), tls=None):
    """`seen` has each request's headers, and `bodies` its body. One in the list `first` is given ahead of `body`."""

    async def answer(request):
        server.bodies.append(await request.read())
        server.seen.append(request.headers)
        data = server.first.pop(0) if server.first else body
        return web.Response(
            status=status, body=data, headers={"Content-Type": "application/json", **dict(headers)}
        )

    (app := web.Application()).router.add_route("*", "/{path:.*}", answer)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    server = SimpleNamespace(
        url=f"http{'s' * bool(tls)}://127.0.0.1:{runner.addresses[0][1]}", seen=[], bodies=[], first=[]
    )
    try:
        yield server
    finally:
        await runner.cleanup()


def sse(event, name=None):
    return (f"event: {name}\n" * bool(name) + f"data: {json.dumps(event)}\n\n").encode()


def frame(name, payload, kind="event"):
    """One message of AWS's event-stream format. `kind` may be `exception`."""
    fields = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(f">B{len(key)}sBH{len(text)}s", len(key), key.encode(), 7, len(text), text.encode())
        for key, text in fields.items()
    )
    body = json.dumps(payload).encode()
    message = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message += struct.pack(">I", crc32(message)) + headers + body
    return message + struct.pack(">I", crc32(message))
