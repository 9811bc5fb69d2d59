"""Runs contenders against each other on one link and one kind of data."""

import itertools
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from . import data, iperf
from .contenders import Contender, Course, Outcome
from .hosts import Host, Link, Shape, quote

Result = dict[str, Any]
# The link takes each (Mbit/s, seconds) in turn while a copy runs.
Schedule = tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Race:
    name: str
    shape: Shape
    source: Callable[[], Path]
    # These always run the full distance.
    finalists: list[Contender]
    # These run once, on `heat`. The best peer and the best fixed level join the finalists.
    hopefuls: list[Contender] = field(default_factory=list)
    heat: Callable[[], Path] | None = None
    schedule: Schedule = ()
    to_tmpfs: bool = False
    # Multiplies the rounds, because runs of about a second vary most.
    repeats: int = 1

    @property
    def meets_the_disk(self) -> bool:
        return not self.to_tmpfs and (self.shape.mbit or 0) > 1000


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    outcome: Outcome


def checksum(host: Host, path: Path) -> str:
    """Of every file's name and bytes."""
    listing = f"find {quote(path.name)} -type f -print0 | LC_ALL=C sort -z | xargs -0 cksum"
    return host.run(f"cd {quote(path.parent)}; {listing} | cksum")


def warm(host: Host, source: Path) -> None:
    """Every contender starts from the page cache. pts would leave a cold file cold, and the peers would not."""
    host.run(f"find {quote(source)} -type f -exec cat {{}} + >/dev/null")


def busy_seconds(link: Link) -> float:
    """All CPU time on both machines, so that the kernel's work for a transfer counts too."""
    total = 0.0
    for host in (link.near, link.far) if link.is_real else (link.near,):
        user, nice, system, _idle, _waiting, irq, softirq = map(int, host.run("head -1 /proc/stat").split()[1:8])
        total += (user + nice + system + irq + softirq) / 100
    return total


@contextmanager
def following(link: Link, schedule: Schedule) -> Iterator[None]:
    done = threading.Event()

    def change() -> None:
        for mbit, seconds in itertools.cycle(schedule):
            link.set_rate(mbit)
            if done.wait(seconds):
                return

    changer = threading.Thread(target=change)
    changer.start()
    try:
        yield
    finally:
        done.set()
        changer.join()


def lap(course: Course, contender: Contender, source: Path, expected: str, schedule: Schedule) -> Run:
    link, folder = course.link, course.landing / f"run-{time.monotonic_ns()}"
    link.far.run(f"mkdir {quote(folder)}")
    with contender.prepare(course, source, folder) as ready:
        for host in (link.near, link.far):
            host.run("sync")
        warm(link.near, source)
        busy = busy_seconds(link)
        with following(link, schedule):
            began = time.monotonic()
            outcome = ready.go()
            seconds = outcome.seconds or time.monotonic() - began
        run = Run(seconds, busy_seconds(link) - busy, outcome)
        ready.collect()
        if any(checksum(link.far, copy) != expected for copy in (ready.copy, *ready.other_copies)):
            raise RuntimeError(f"{contender.name} made a wrong copy")
    # Many small files stay until the race is over: ext4 is slow to reuse freshly freed inodes.
    if source.is_file():
        link.far.run(f"rm -rf {quote(folder)}")
    print(f"  {contender.name:40}{seconds:8.2f} s", file=sys.stderr)
    return run


def measure(
    course: Course, contenders: list[Contender], source: Path, rounds: int, schedule: Schedule = ()
) -> list[Result]:
    """Interleaved, so that a drift in the machine's speed touches all alike."""
    size, expected = data.size_of(source), checksum(course.link.near, source)
    runs: dict[str, list[Run]] = {contender.name: [] for contender in contenders}
    for turn in range(rounds):
        # Shuffled, because a run can leave the disk busy for the next.
        for contender in random.Random(turn).sample(contenders, len(contenders)):
            runs[contender.name].append(lap(course, contender, source, expected, schedule))

    def summarise(contender: Contender) -> Result:
        own = runs[contender.name]
        seconds, middle = statistics.median(run.seconds for run in own), sorted(own, key=lambda run: run.seconds)
        return {
            "name": contender.name,
            "kind": contender.kind,
            "bytes": size,
            "all_seconds": [round(run.seconds, 3) for run in own],
            "mb_per_second": round(size / 1e6 / seconds, 1),
            "cpu_seconds_per_gb": round(statistics.median(run.cpu_seconds for run in own) / (size / 1e9), 2),
            **asdict(middle[len(own) // 2].outcome),
            "seconds": round(seconds, 4),
        }

    return sorted(map(summarise, contenders), key=lambda result: -result["mb_per_second"])


def dd_rate(host: Host, folder: Path) -> float:
    """Random bytes from memory to disk with an fsync, in MB/s: the faster of buffered and direct."""
    source = Path(host.run("mktemp -p /dev/shm").strip())
    seconds: dict[str, list[float]] = {"": [], "oflag=direct": []}
    try:
        host.run(f"head -c 32M /dev/urandom >{source}.part; for _ in $(seq 22); do cat {source}.part; done >{source}")
        for flags in [*seconds] * 3:
            began = time.monotonic()
            host.run(f"dd if={source} of={quote(folder / 'dd')} bs=1M conv=fsync {flags}")
            seconds[flags].append(time.monotonic() - began)
            host.run(f"rm {quote(folder / 'dd')}; sync")
    finally:
        host.run(f"rm -f {source} {source}.part")
    return 22 * 32 * 2**20 / 1e6 / min(map(statistics.median, seconds.values()))


def run_race(course: Course, race: Race, rounds: int) -> Result:
    print(f"{race.name}", file=sys.stderr)
    source = race.source()
    heats = measure(course, race.hopefuls, race.heat() if race.heat else source, 1, race.schedule)
    best = [next((result["name"] for result in heats if result["kind"] == kind), "") for kind in ("peer", "fixed")]
    promoted = [hopeful for hopeful in race.hopefuls if hopeful.name in best and hopeful not in race.finalists]
    final = measure(course, race.finalists + promoted, source, rounds * race.repeats, race.schedule)
    limits = {"dd": round(dd_rate(course.link.far, course.landing), 1)} if race.meets_the_disk else {}
    if not race.schedule:
        limits["iperf3"] = round(iperf.one_stream(course.link) / 1e6, 1)
    return {"name": race.name, "limits_mb_per_second": limits, "final": final, "heats": heats}
