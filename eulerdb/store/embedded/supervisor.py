"""The file locks that track a server's clients, and the process that stops it after the last.

The kernel releases a file lock when its holder exits, so the locks stay accurate after `kill -9`:

- `control.lock` is held while starting or stopping;
- `clients.lock` is shared by all clients;
- `server.lock` is inherited by every process of the server.

This file also runs as a script, and so imports only the standard library.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

POLL_INTERVAL_SECONDS = 0.003
LOCK_FILE_NAMES = ("control.lock", "clients.lock", "server.lock")


def acquire_lock(path: Path, mode: int = fcntl.LOCK_EX) -> BinaryIO:
    """Take a lock, which lasts until every copy of the returned file is closed.

    The file must exist: creating it could race with a user who deletes the directory.
    """
    file = path.open("r+b", buffering=0)
    try:
        fcntl.flock(file, mode)
    except BaseException:
        file.close()
        raise
    return file


def is_locked(path: Path) -> bool:
    try:
        acquire_lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB).close()
    except BlockingIOError:
        return True
    return False


def read_postmaster_pid(server_directory: Path) -> list[str]:
    """Return the lines of postmaster.pid: 0 is the pid, 4 the socket directory, 7 the status."""
    try:
        lines = os.fsdecode((server_directory / "data" / "postmaster.pid").read_bytes()).split("\n")
    except FileNotFoundError:
        lines = []
    return lines + [""] * (8 - len(lines))


def stop_if_idle(server_directory: Path) -> bool:
    """Stop the server unless it has keep-alive or a client. Return whether it is stopped."""
    with acquire_lock(server_directory / "control.lock"):
        if not is_locked(server_directory / "server.lock"):
            return True
        if (server_directory / "keep").exists() or is_locked(server_directory / "clients.lock"):
            return False
        is_signalled = False
        while is_locked(server_directory / "server.lock"):
            if not is_signalled and (pid := read_postmaster_pid(server_directory)[0]):
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGINT)
                is_signalled = True
            time.sleep(POLL_INTERVAL_SECONDS)
        return True


def _supervise_server(
    server_directory: Path, socket_directory: Path, server_lock: int, command: list[str]
) -> None:
    server = subprocess.Popen(command, pass_fds=[server_lock])
    os.write(server_lock, str(server.pid).encode())
    os.close(server_lock)
    try:
        while server.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                server.wait(0.25)
            if server.returncode is None:
                stop_if_idle(server_directory)
    except FileNotFoundError:  # the directory was deleted
        server.send_signal(signal.SIGQUIT)
        server.wait()
    if socket_directory != server_directory:
        shutil.rmtree(socket_directory, ignore_errors=True)


# The supervisor detaches, so that no client has a child process to reap.
if __name__ == "__main__" and os.fork() == 0:
    _supervise_server(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
