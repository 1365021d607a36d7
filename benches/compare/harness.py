"""Shared by the benchmark commands: building programs, and starting and monitoring servers."""

import contextlib
import json
import os
import re
import secrets
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
# The counts in a generator's report that must be zero.
FAULTS = ["lost", "duplicate", "reordered", "corrupt", "errors"]

type Command = list[str | Path]
type Report = dict[str, Any]


def run_command(*command: str | Path, cwd: str | None = None) -> None:
    subprocess.run(command, cwd=cwd, stdout=sys.stderr, check=True)


def read_output(*command: str | Path) -> str:
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).strip()


def build_binary(package: str, binary: str) -> Path:
    manifest = ["--manifest-path", ROOT / "Cargo.toml"]
    run_command("cargo", "build", "--release", "--locked", "--package", package, *manifest)
    metadata = json.loads(read_output("cargo", "metadata", "--no-deps", "--format-version", "1", *manifest))
    return Path(metadata["target_directory"], "release", binary)


def create_environment() -> dict[str, str]:
    """Returns this process's environment without its HAIP_* variables, and with a new secret."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HAIP_")}
    return kept | {"HAIP_JWT_SECRET": secrets.token_hex(24)}


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start_server(
    stack: contextlib.ExitStack, command: Command, ready_pattern: str, **options: Any
) -> tuple[subprocess.Popen[str], re.Match[str]]:
    """Runs a server until `stack` is closed. Returns it, and the first match of `ready_pattern` in its output."""
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options))
    stack.callback(server.kill)
    for line in server.stdout:
        if match := re.search(ready_pattern, line):
            return server, match
    raise RuntimeError(f"{' '.join(map(str, command))} did not start")


def read_cpu_seconds(process: subprocess.Popen[str]) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
