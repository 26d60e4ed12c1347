"""A shop with a chat. Run it with `.venv/bin/python examples/shop/shop.py`, and open the address that it prints.

A real shop has only one job here, which is `token_for`: the page talks to aw-serve itself.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jwt

HERE = Path(__file__).parent
SECRET = secrets.token_hex(32)
CONSOLE = os.environ.get("AW_SERVE_CONSOLE", "127.0.0.1:8080")


def token_for(customer: str) -> str:
    return jwt.encode({"sub": customer, "aud": "shop-chat", "exp": time.time() + 900}, SECRET)


class Pages(SimpleHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path != "/chat-access":
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        # Everyone is Ann here. A real shop would look at its own sign-in.
        self.wfile.write(json.dumps({"url": f"http://{CONSOLE}", "token": token_for("ann")}).encode())
        return None

    def log_message(self, *_: object) -> None:
        pass


def main() -> None:
    address = "127.0.0.1", int(os.environ.get("SHOP_PORT", "8000"))
    with (
        ThreadingHTTPServer(address, partial(Pages, directory=HERE / "site")) as shop,
        tempfile.NamedTemporaryFile("w") as users,
    ):
        origins = [f"http://{host}:{shop.server_port}" for host in ("127.0.0.1", "localhost")]
        issuer = {
            "secret_env": "SHOP_SECRET",
            "audience": "shop-chat",
            "agents": ["triage", "delivery"],
            "origins": origins,
        }
        print(json.dumps({"customers": [issuer]}), file=users, flush=True)
        threading.Thread(target=shop.serve_forever, daemon=True).start()
        print(f"The shop is at {origins[0]}", flush=True)
        settings = {"SHOP_SECRET": SECRET, "AW_SERVE_CONSOLE": CONSOLE, "AW_SERVE_CONSOLE_USERS": users.name}
        dev = [sys.executable, "-m", "aw_serve", "dev", "--no-sample", "--packs", str(HERE.parent / "packs")]
        with subprocess.Popen(dev, env={"AW_SERVE_LOG_LEVEL": "warning", **os.environ, **settings}) as served:
            signal.signal(signal.SIGTERM, lambda *_: served.terminate())
            with suppress(KeyboardInterrupt):
                served.wait()
            served.wait()


if __name__ == "__main__":
    main()
