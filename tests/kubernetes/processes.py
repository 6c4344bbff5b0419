"""Finding, running and waiting for programs."""

import os
import random
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

REPO = Path(__file__).resolve().parents[2]
TOOLS = Path(os.environ.get("MICA_TOOLS", REPO / "target/tools"))
FOLDERS = [TOOLS / it for it in ("kubernetes/bin", "s3/bin", "docker/usr/bin")]
PATH = os.pathsep.join([*map(str, FOLDERS), os.environ["PATH"], "/usr/sbin", "/sbin"])
BEGAN = time.monotonic()

T = TypeVar("T")


def say(text: str) -> None:
    print(f"{time.monotonic() - BEGAN:6.0f} s  {text}", flush=True)


def attempt(*words: object, stdin: str = "", **variables: str) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "PATH": PATH, **variables}
    command = [str(word) for word in words]
    return subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True, check=False)


def output_of(ended: subprocess.CompletedProcess[str]) -> str:
    assert ended.returncode == 0, f"{ended.args} ended with {ended.returncode}:\n{ended.stdout}{ended.stderr}"
    return ended.stdout.strip()


def run(*words: object, stdin: str = "", **variables: str) -> str:
    """Runs a program that has to succeed, and returns what it printed."""
    return output_of(attempt(*words, stdin=stdin, **variables))


@contextmanager
def background(log: Path, *words: object, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a program in the log's folder, without the caller's environment, until the block ends."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            [str(word) for word in words],
            cwd=log.parent,
            env={"PATH": PATH, "HOME": str(log.parent), **variables},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
    try:
        yield process
    finally:
        if process.poll() not in (None, 0, -9):
            print(f"{log.name} ends with:", *log.read_text(errors="replace").splitlines()[-20:], sep="\n")
        process.kill()
        process.wait()


def wait_until(what: str, find: Callable[[], T | None], patience: float = 900, pause: float = 2) -> T:
    """Returns the first value of `find` that is true. The limit only ends a test that would hang."""
    deadline = time.monotonic() + patience
    while not (found := find()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(pause)
    return found


def free_ports(count: int) -> list[int]:
    """They lie below those that the kernel picks, and those that the Rust tests use."""

    def is_free(port: int) -> bool:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                return False
            return True

    free = filter(is_free, random.sample(range(11_000, 20_000), 1000))
    return [next(free) for _ in range(count)]
