"""The disk cache of compiled kernels never runs stale or corrupt machine code."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import eulerdb

CALLEE = """
from eulerdb.jit import kernel

@kernel
def get_increment():
    return {increment}
"""
CALLER = """
from eulerdb.jit import kernel
from eulerdb.new_package.nested.callee import get_increment

@kernel
def add_increment(value):
    return value + get_increment()
"""
# A write past this limit fails as it would on a full disk.
LIMIT_FILE_SIZE = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
"""


@pytest.fixture
def package(tmp_path):
    """A package with the real jit.py, and a kernel that calls one in another directory."""
    directory = tmp_path / "eulerdb"
    (directory / "new_package/nested").mkdir(parents=True)
    (directory / "__init__.py").touch()
    shutil.copy(Path(eulerdb.__file__).with_name("jit.py"), directory)
    (directory / "caller.py").write_text(CALLER)
    write_callee(directory, 1)
    assert run_kernel(directory) == (11, True)
    return directory


def write_callee(package, increment):
    (package / "new_package/nested/callee.py").write_text(CALLEE.format(increment=increment))


def run_kernel(package, setup=""):
    """Return the kernel's result in a new process, and whether that process compiled."""
    code = f"{setup}\nfrom eulerdb.caller import add_increment\nprint(add_increment(10))"
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    process = subprocess.run(
        [sys.executable, "-B", "-c", code],
        env=environment | {"PYTHONPATH": str(package.parent)},
        cwd=package.parent,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return int(process.stdout), "compiling" in process.stderr


def test_editing_a_callee_invalidates_the_cache(package):
    assert run_kernel(package) == (11, False)
    write_callee(package, 2)
    assert run_kernel(package) == (12, True)


def test_failed_write_after_an_upgrade_leaves_no_stale_code(package):
    write_callee(package, 2)
    assert run_kernel(package, LIMIT_FILE_SIZE) == (12, True)
    assert run_kernel(package) == (12, True)
    assert not list(package.rglob("*.tmp"))


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-900] + bytes(100) + data[-800:]],
    ids=["empty", "overwritten"],
)
def test_corrupt_cache_files_are_replaced(package, corrupt):
    for path in package.rglob("*.nb?"):
        path.write_bytes(corrupt(path.read_bytes()))
    assert run_kernel(package) == (11, True)
    assert run_kernel(package) == (11, False)
