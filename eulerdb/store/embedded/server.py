"""Creating and starting the embedded server, and leasing it to clients."""

import fcntl
import os
import pwd
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from eulerdb.errors import ServerError
from eulerdb.store.embedded import binaries, supervisor
from eulerdb.store.embedded.supervisor import acquire_lock, is_locked, read_postmaster_pid

_ROLE = "postgres"  # a role named like the schema would create its own tables there
_SOCKET_NAME = ".s.PGSQL.5432"
_START_TIMEOUT_SECONDS = 300  # crash recovery can take this long
_REQUIRED_SETTINGS = ("listen_addresses=", "port=5432", "unix_socket_permissions=0700", "fsync=on")
_INITIAL_CONFIGURATION = (
    "shared_buffers = 256MB\nmax_wal_size = 2GB\njit = off\nlog_checkpoints = off\n"
)


class EmbeddedServer:
    """One client's handle on the server in a private subdirectory of `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.expanduser().resolve() / "eulerdb-server"
        if "\n" in str(self.directory):
            raise ServerError("PostgreSQL cannot run in a directory with a line break in its path")
        self._data_directory = self.directory / "data"
        self._lease: BinaryIO | None = None

    def acquire_lease(self) -> dict[str, str]:
        """Start the server if it is stopped, and return its libpq parameters.

        It runs at least until `release_lease`.
        """
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.directory.stat().st_uid != os.geteuid():
                raise ServerError(
                    f"{self.directory} belongs to another user: run eulerdb as that user"
                )
            for name in supervisor.LOCK_FILE_NAMES:
                (self.directory / name).touch()
            with acquire_lock(self.directory / "control.lock") as control_lock:
                self._lease = self._lease or acquire_lock(
                    self.directory / "clients.lock", fcntl.LOCK_SH
                )
                socket_directory = self._wait_until_ready() or self._start_server(control_lock)
        except OSError as error:
            raise ServerError(f"cannot run a server in {self.directory.parent}: {error}") from error
        return {"host": socket_directory, "port": "5432", "user": _ROLE, "dbname": "postgres"}

    def release_lease(self) -> None:
        if self._lease is not None:
            self._lease.close()
            self._lease = None
            with suppress(FileNotFoundError):
                supervisor.stop_if_idle(self.directory)

    def enable_keep_alive(self) -> None:
        """Keep the server running without clients, until `disable_keep_alive`."""
        (self.directory / "keep").touch()

    def disable_keep_alive(self) -> bool:
        """Stop the server unless it has clients. Return whether it is stopped."""
        (self.directory / "keep").unlink(missing_ok=True)
        return not (self.directory / "server.lock").exists() or supervisor.stop_if_idle(
            self.directory
        )

    def _wait_until_ready(self) -> str | None:
        """Return the socket directory once the server is ready, or None if it is not running."""
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while is_locked(self.directory / "server.lock"):
            pid_file_lines = read_postmaster_pid(self.directory)
            if pid_file_lines[7].strip() == "ready":
                with socket.socket(socket.AF_UNIX) as probe:
                    if probe.connect_ex(os.path.join(pid_file_lines[4], _SOCKET_NAME)) == 0:
                        return pid_file_lines[4]
            if time.monotonic() > deadline:
                raise ServerError(f"the server is not ready: see {self.directory / 'server.log'}")
            time.sleep(supervisor.POLL_INTERVAL_SECONDS)
        return None

    def _start_server(self, control_lock: BinaryIO) -> str:
        has_cluster = self._data_directory.exists()
        major = int((self._data_directory / "PG_VERSION").read_text()) if has_cluster else None
        programs = binaries.find_server_directory(major, self.directory.parent)
        launcher, owner = _find_unprivileged_launcher(self._data_directory)
        if not has_cluster:
            self._create_cluster([*launcher, str(programs / "initdb")], owner, control_lock)
        _change_owner(self._data_directory, owner)
        self._remove_stale_files()
        # A socket's path is limited to about 100 bytes, and libpq and postgres split it at commas.
        is_usable_path = re.fullmatch(r"[\w /.-]{1,80}", str(self.directory), re.ASCII)
        socket_directory = (
            str(self.directory)
            if is_usable_path
            else tempfile.mkdtemp(prefix="eulerdb-", dir="/tmp")
        )
        command = [*launcher, str(programs / "postgres"), "-D", str(self._data_directory)]
        command += ["-k", socket_directory]
        command += [f"--{setting}" for setting in _REQUIRED_SETTINGS]
        log = self.directory / "server.log"
        if log.exists():
            log.replace(self.directory / "server.old.log")
        with acquire_lock(self.directory / "server.lock") as server_lock, log.open("ab") as output:
            server_lock.truncate(0)
            script = [sys.executable, "-I", "-S", supervisor.__file__]
            arguments = [str(self.directory), socket_directory, str(server_lock.fileno())]
            _run_with_lock([*script, *arguments, *command], server_lock, output)
        if self._wait_until_ready():
            return socket_directory
        raise ServerError(f"the server did not start: {_read_last_error(log)} (see {log})")

    def _create_cluster(self, initdb: list[str], owner: int, control_lock: BinaryIO) -> None:
        temporary_directory, log = self.directory / "data.new", self.directory / "initdb.log"
        shutil.rmtree(temporary_directory, ignore_errors=True)
        temporary_directory.mkdir(mode=0o700)
        _change_owner(temporary_directory, owner)
        options = ["-U", _ROLE, "--auth=trust", "--encoding=UTF8", "--locale=C"]
        with log.open("wb") as output:
            if _run_with_lock(
                [*initdb, "-D", str(temporary_directory), *options], control_lock, output
            ):
                raise ServerError(f"initdb failed: {_read_last_error(log)} (see {log})")
        with (temporary_directory / "postgresql.conf").open("a") as settings:
            settings.write(_INITIAL_CONFIGURATION)
        temporary_directory.rename(self._data_directory)

    def _remove_stale_files(self) -> None:
        """After a crash, another process may have the old pid, which would block the start."""
        if read_postmaster_pid(self.directory)[0] == (self.directory / "server.lock").read_text():
            (self._data_directory / "postmaster.pid").unlink(missing_ok=True)
            (self.directory / f"{_SOCKET_NAME}.lock").unlink(missing_ok=True)
        (self.directory / "keep").unlink(missing_ok=True)


def _run_with_lock(command: list[str], lock: BinaryIO, output: BinaryIO) -> int:
    """Run a program that inherits `lock`, which stays held even if this process is killed."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    return subprocess.call(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        cwd="/",
        env=environment | {"LC_ALL": "C"},
        pass_fds=[lock.fileno()],
        start_new_session=True,
    )


def _read_last_error(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines() or ["no message"]
    return next((line for line in reversed(lines) if re.search("FATAL|error", line)), lines[-1])


def _find_unprivileged_launcher(data_directory: Path) -> tuple[list[str], int]:
    """Return a command prefix that runs PostgreSQL as a non-root user, and its files' uid."""
    if os.geteuid() != 0:
        return [], os.geteuid()
    nobody = pwd.getpwnam("nobody")
    uid, gid = nobody.pw_uid, nobody.pw_gid
    unshare_command = ["unshare", "--user", f"--map-user={uid}", f"--map-group={gid}"]
    # Containers forbid user namespaces. This keeps the one capability needed to traverse root's
    # private directories, which stay inaccessible to other processes of the user nobody.
    setpriv_command = ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
    setpriv_command += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    setpriv_command += ["--securebits=+no_setuid_fixup"]
    for launcher, owner in ((unshare_command, 0), (setpriv_command, uid)):
        with suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([*launcher, "true"], capture_output=True, check=True)
            return launcher, owner
    raise ServerError(
        f"PostgreSQL refuses to run as root in {data_directory.parent}, and neither unshare nor "
        "setpriv works here: run as an ordinary user, or give a server's URL"
    )


def _change_owner(data_directory: Path, owner: int) -> None:
    if data_directory.stat().st_uid != owner:
        for path in [*data_directory.rglob("*"), data_directory]:
            os.chown(path, owner, -1, follow_symlinks=False)
