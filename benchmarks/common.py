"""Shared by all benchmarks: the data and cache directories, timers, and table output."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

DATA = Path(os.environ.get("EULERDB_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
CACHE = Path(os.environ.get("EULERDB_BENCH_CACHE", Path(__file__).parent / ".cache"))


def time_calls(function, inputs):
    """Call `function` on each input; return the results and the milliseconds of each call."""
    results, seconds = [], []
    for value in inputs:
        start = time.perf_counter()
        results.append(function(value))
        seconds.append(time.perf_counter() - start)
    return results, np.array(seconds) * 1000


def measure_command(*command):
    """Run a command; return its seconds and its peak memory in MB."""
    # A child inherits its parent's peak RSS, so a small intermediate process starts the command.
    script = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
    result = subprocess.run(
        [sys.executable, "-S", "-c", script, *map(str, command)], capture_output=True, text=True
    )
    assert not result.returncode, result.stderr
    seconds, kilobytes = map(float, result.stdout.split())
    return seconds, kilobytes * 1024 / 1e6


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
