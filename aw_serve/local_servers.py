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

from aw_serve.settings import SettingsError

_FIRST_PORT = 20_000
"""The fixed ports start here, and end below the system's range of ephemeral ports."""


def find_program(name: str) -> str | None:
    """Find a program on PATH or in sbin, where Debian puts nats-server."""
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(["/usr/local/sbin", "/usr/sbin"]))


def free_port() -> int:
    """Return a port that a server can listen on, and that the system won't assign to anyone else for a minute.

    Closing a connection from the listening side leaves the port in TIME_WAIT, which reserves it.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        port: int = listener.getsockname()[1]
        return port


@contextmanager
def ports_for(folder: Path, count: int) -> Iterator[list[int]]:
    """Yield ports that are the same each time for a given folder.

    A port that is in use is replaced by a free one. If another process has locked the folder, all of them are.
    """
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
    """A server process that runs for the length of a `with` block. It keeps its data across a stop and a start."""

    def __init__(self, command: Sequence[str], scheme: str, port: int, folder: Path) -> None:
        self.port, self.url = port, f"{scheme}://127.0.0.1:{port}"
        self._command = [find_program(command[0]) or command[0], *command[1:]]
        self._log = folder / f"{scheme}-{port}.log"

    def start(self) -> None:
        with self._log.open("ab") as log:
            # The server gets its own session, so that Ctrl-C doesn't stop it before the replica has drained.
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
def killed_with_this_process(servers: Sequence[LocalServer], folder: Path) -> Iterator[None]:
    """Kill the servers and remove their data if this process is killed.

    A helper shell does that when its pipe from this process closes.
    """
    pids = [str(server.process.pid) for server in servers]
    command = ["/bin/sh", "-c", 'read -r _; kill -9 "$@"; rm -rf "$0"', str(folder), *pids]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as shell:
        try:
            yield
        finally:
            shell.kill()


@contextmanager
def own_folder(folder: Path) -> Iterator[Path]:
    """Make the folder if need be, and lock it, since two servers on the same files would damage them."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise SettingsError(f"{folder} can't be used: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise SettingsError(f"another `aw-serve dev` is using {folder}") from None
        yield folder.resolve()


def nats_server(folder: Path, *options: str, port: int | None = None, name: str = "") -> LocalServer:
    """Its data is in the subfolder `name`, or else in one that is named by its port."""
    port = port or free_port()
    data = folder / (name or f"nats-{port}")
    command = ["nats-server", "-a", "127.0.0.1", "-p", str(port), "-js", "-sd", str(data)]
    return LocalServer([*command, *options], "nats", port, folder)


def redis_server(folder: Path, *options: str, port: int | None = None, name: str = "") -> LocalServer:
    port = port or free_port()
    (data := folder / (name or f"redis-{port}")).mkdir(exist_ok=True)
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--dir", str(data), "--save", ""]
    return LocalServer([*command, *options], "redis", port, folder)
