"""Private NATS and Redis servers on loopback, from the programs on this machine."""

import fcntl
import os
import shutil
import socket
import subprocess
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

_FIRST_PORT = 20_000
"""With those after it, below the range from which systems hand ports out."""


def find_program(name: str) -> str | None:
    """Debian puts nats-server in sbin, which isn't on an ordinary user's PATH."""
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(["/usr/local/sbin", "/usr/sbin"]))


def free_port() -> int:
    """A port that the system will hand to nobody else for a minute, though a server may still listen on it.

    Closing a connection from the listening side leaves the port in TIME_WAIT, which is what keeps it.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        port: int = listener.getsockname()[1]
        return port


@contextmanager
def ports_for(folder: Path, count: int) -> Iterator[list[int]]:
    """The same ones each time for that folder, but for any that is taken, or if another process has the folder."""
    first = _FIRST_PORT + zlib.crc32(os.fsencode(folder.resolve())) % 3000 * count
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ports = [port if _is_free(port) else free_port() for port in range(first, first + count)]
        except OSError:
            ports = [free_port() for _ in range(count)]
        yield ports
    finally:
        os.close(lock)


def _is_free(port: int) -> bool:
    try:
        with socket.create_server(("127.0.0.1", port)):
            return True
    except OSError:
        return False


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class LocalServer:
    """Runs for the length of a `with` block. It can be stopped and started again, with its data."""

    def __init__(self, command: Sequence[str], scheme: str, port: int, folder: Path) -> None:
        self.port, self.url = port, f"{scheme}://127.0.0.1:{port}"
        self._command = [find_program(command[0]) or command[0], *command[1:]]
        self._log = folder / f"{scheme}-{port}.log"

    def start(self) -> None:
        with self._log.open("ab") as log:
            # In a session of its own, so that Ctrl-C doesn't stop it before the replica has drained.
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, start_new_session=True)
        give_up_at = time.monotonic() + 20
        while self.process.poll() is None and time.monotonic() < give_up_at:
            if is_listening(self.port):
                return
            time.sleep(0.005)
        self.stop()
        raise RuntimeError(f"{self._command[0]} didn't start: {self._log.read_text()[-500:]}")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


@contextmanager
def ending_with_us(servers: Sequence[LocalServer], folder: Path) -> Iterator[None]:
    """Should this process be killed, a shell that waits on a pipe from it ends the servers and removes their data."""
    pids = [str(server.process.pid) for server in servers]
    command = ["/bin/sh", "-c", 'read -r _; kill -9 "$@"; rm -rf "$0"', str(folder), *pids]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as shell:
        try:
            yield
        finally:
            shell.kill()


def nats_server(folder: Path, *options: str, port: int | None = None) -> LocalServer:
    port = port or free_port()
    command = ["nats-server", "-a", "127.0.0.1", "-p", str(port), "-js", "-sd", str(folder / f"nats-{port}")]
    return LocalServer([*command, *options], "nats", port, folder)


def redis_server(folder: Path, *options: str, port: int | None = None) -> LocalServer:
    port = port or free_port()
    (data := folder / f"redis-{port}").mkdir(exist_ok=True)
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--dir", str(data), "--save", ""]
    return LocalServer([*command, *options], "redis", port, folder)
