"""A real Postgres server of our own, on loopback, in a temporary folder."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg


def find_postgres():
    """The folder of its programs, which Debian keeps off the PATH."""
    on_path = filter(None, [shutil.which("initdb")])
    found = [*map(Path, on_path), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))[::-1]]
    return found[0].resolve().parent if found else None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Postgres:
    def __init__(self, user="lab", password="open-sesame"):
        self.user, self.password, self.port = user, password, free_port()
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self._owner = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._owner:
            shutil.chown(self._folder, self._owner)
        (secret := self._folder / "password").write_text(password)
        secret.chmod(0o644)
        self._run(
            "initdb", "-U", user, "--pwfile", secret, "-A", "scram-sha-256", "-E", "UTF8", "-N"
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(check=False)
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -F"  # No test cuts the power: no fsync.
        self._run("pg_ctl", "start", "-w", "-o", options, "-l", self._folder / "log")

    def stop(self, check=True):
        """As in a crash: it has to recover when it starts again."""
        self._run("pg_ctl", "stop", "-w", "-m", "immediate", check=check)

    def create(self, name=None):
        """A new database's URL."""
        name = name or f"jobs_{uuid.uuid4().hex}"
        login = {"user": self.user, "password": self.password, "dbname": "postgres"}
        with psycopg.connect(host="127.0.0.1", port=self.port, autocommit=True, **login) as admin:
            admin.execute(f"CREATE DATABASE {name}")
        return f"postgresql://{self.user}:{self.password}@127.0.0.1:{self.port}/{name}"

    def _run(self, program, *arguments, check=True):
        command = [find_postgres() / program, "-D", self._folder / "data", *arguments]
        options = {"user": self._owner, "cwd": self._folder, "env": os.environ | {"LC_ALL": "C"}}
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == 0 or not check, result.stdout + result.stderr
