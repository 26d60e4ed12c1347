"""A PostgreSQL server on loopback, and an empty database of either kind."""

import getpass
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg
import sqlalchemy

from aw_serve.local_servers import LocalServer, free_port


def program(name):
    """Debian and Homebrew keep PostgreSQL's programs off PATH."""
    places = ("usr/lib/postgresql/*/bin", "opt/homebrew/opt/postgresql*/bin", "usr/local/opt/postgresql*/bin")
    found = [folder / name for place in places for folder in sorted(Path("/").glob(place))]
    return str(found[-1]) if found else name


class Postgres(LocalServer):
    def start(self):
        super().start()
        give_up_at = time.monotonic() + 60
        while subprocess.run([program("pg_isready"), "-q", "-d", self.admin_url], check=False).returncode:
            assert time.monotonic() < give_up_at, "PostgreSQL didn't get ready"

    def stop(self):
        """At once, and with its other processes."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    @property
    def admin_url(self):
        return f"postgresql://aw@127.0.0.1:{self.port}/postgres"


@contextmanager
def postgres_server():
    """PostgreSQL won't run as root, so then its folder and its processes are nobody's."""
    with tempfile.TemporaryDirectory(prefix="aw-postgres-") as folder:
        user = []
        if getpass.getuser() == "root":
            shutil.chown(folder, "nobody")
            user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        data, port = f"{folder}/data", free_port()
        initdb = [program("initdb"), "-D", data, "-U", "aw", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run([*user, *initdb], check=True, capture_output=True, cwd=folder)
        command = [program("postgres"), "-D", data, "-h", "127.0.0.1", "-p", str(port), "-k", folder]
        with Postgres([*user, *command], "postgresql", port, Path(folder)) as server:
            yield server


def new_database(admin_url):
    with psycopg.connect(admin_url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {(name := f't{uuid.uuid4().hex}')}")
    return f"{admin_url.rpartition('/')[0]}/{name}"


def sql(url, statement):
    """The rows, if there are any."""
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        result = connection.exec_driver_sql(statement)
        return [tuple(row) for row in result] if result.returns_rows else None
