"""The CPU time of each thread of a process, from /proc."""

import os
import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from .daemons import Daemon

# CPU seconds by "NAME/THREAD_ID".
ThreadSeconds = dict[str, float]
ENDED = "ended threads"
SAMPLE_SECONDS = 0.02


def listing(pid: object) -> str:
    """A command that prints for `parse` how a process's threads stand. A thread may end before it is read."""
    return f"grep -sH '' /proc/{pid}/task/*/{{comm,schedstat}} || true"


def parse(listings: str) -> ThreadSeconds:
    """A thread's last listing counts."""
    names = dict(re.findall(r"/task/(\d+)/comm:(.*)", listings))
    nanoseconds = dict(re.findall(r"/task/(\d+)/schedstat:(\d+)", listings))
    return {f"{name}/{number}": int(nanoseconds.get(number, 0)) / 1e9 for number, name in names.items()}


def sampled(command: str) -> str:
    """A script that runs a command, and lists its threads again and again until it ends."""
    look = f"{listing('$!')}; grep -sH '' /proc/$!/stat || true"
    return f"{command} >/dev/null & while [ -d /proc/$! ]; do {look}; sleep {SAMPLE_SECONDS}; done; wait $!"


def parse_sampled(output: str) -> ThreadSeconds:
    """Most threads of `io::parallel` end between two samples, so only the process's own total has their time."""
    used = parse(output)
    ticks = re.findall(r"/proc/\d+/stat:.*\) (.*)", output)[-1].split()[11:13]
    total = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return {**used, ENDED: round(max(0, total - sum(used.values())), 2)}


@contextmanager
def accounting(daemon: Daemon, into: ThreadSeconds, samples: bool = False) -> Iterator[None]:
    """Notes what a daemon's threads used during the block. Only sampling, which costs CPU, names threads that end."""
    listings = [daemon.host.run(listing(daemon.pid))]
    total_before = daemon.cpu_seconds()
    done = threading.Event()

    def watch() -> None:
        while samples and not done.wait(SAMPLE_SECONDS):
            listings.append(daemon.host.run(listing(daemon.pid)))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    listings.append(daemon.host.run(listing(daemon.pid)))
    before = parse(listings[0])
    for thread, seconds in parse("".join(listings)).items():
        into[thread] = round(seconds - before.get(thread, 0), 4)
    into[ENDED] = round(max(0, daemon.cpu_seconds() - total_before - sum(into.values())), 2)


def shares(threads: ThreadSeconds) -> list[tuple[str, float]]:
    """Each thread's name and its share of the time, largest first."""
    total = sum(threads.values())
    return [
        (thread.partition("/")[0], threads[thread] / total) for thread in sorted(threads, key=lambda t: -threads[t])
    ]


def serial_shares(threads: ThreadSeconds) -> list[tuple[str, float]]:
    """The shares of the stages that have one thread. A group's threads have one name, or names that end in numbers."""
    named = [(name, share) for name, share in shares(threads) if name != ENDED]
    counts = Counter(name for name, _ in named)
    return [(name, share) for name, share in named if counts[name] == 1 and not name[-1].isdigit()]
