"""How long an append to a master's file takes to show on its subordinate."""

import ctypes
import os
import select
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .daemons import Daemon
from .hosts import Host, quote

BLOCK_BYTES = 4096
PATIENCE_SECONDS = 30
IN_MODIFY = 2
# Returns once the copy has this many bytes.
WaitForSize = Callable[[int], None]


def read_some(source: IO[bytes]) -> bytes:
    if not select.select([source], [], [], PATIENCE_SECONDS)[0] or not (found := source.read(BLOCK_BYTES)):
        raise TimeoutError("an append did not arrive")
    return found


@contextmanager
def watching_here(copy: Path) -> Iterator[WaitForSize]:
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init(), "rb", buffering=0) as events:
        libc.inotify_add_watch(events.fileno(), bytes(copy), IN_MODIFY)

        def wait_for(size: int) -> None:
            while copy.stat().st_size < size:
                read_some(events)

        yield wait_for


@contextmanager
def watching_there(host: Host, copy: Path) -> Iterator[WaitForSize]:
    """The times include the way back from the host."""
    seen_bytes = 0
    # tail ends when its output closes.
    words = host.words(f"exec tail -c +1 -f {quote(copy)}")
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, bufsize=0) as tail:

        def wait_for(size: int) -> None:
            nonlocal seen_bytes
            assert tail.stdout
            while seen_bytes < size:
                seen_bytes += len(read_some(tail.stdout))

        try:
            yield wait_for
        finally:
            tail.terminate()


def latencies(
    master: Daemon, replica: Daemon, name: str, count: int, going: Callable[[], bool] = lambda: True
) -> dict[str, float]:
    """Appends 4 KiB, waits until the replica shows it, and rests 20 ms; `count` times, or while `going` holds."""
    if not (master.data / name).exists():
        master.host.run(f"touch {quote(master.data / name)}")
        master.pts(f"wait {name}")
    copy = replica.data / name
    block = os.urandom(BLOCK_BYTES)
    samples_ms: list[float] = []
    with (
        watching_here(copy) if replica.host.shares_our_files else watching_there(replica.host, copy) as wait_for,
        (master.data / name).open("ab", buffering=0) as log,
    ):
        if not replica.host.shares_our_files:
            # The first append would also time the start of the watcher.
            log.write(block)
            wait_for(log.tell())
        while len(samples_ms) < 2 or (len(samples_ms) < count and going()):
            began = time.perf_counter()
            log.write(block)
            wait_for(log.tell())
            samples_ms.append(1000 * (time.perf_counter() - began))
            time.sleep(0.02)
    percentiles = statistics.quantiles(samples_ms, n=100, method="inclusive")
    return {"appends": len(samples_ms), "p50_ms": percentiles[49], "p99_ms": percentiles[98]}
