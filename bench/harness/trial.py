"""One row of bench/wan while it runs: its link, what has been measured on it, and how that stands to the targets."""

import argparse
import operator
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from . import contenders, data, hosts, iperf, race, ways
from .contenders import Contender, Course
from .hosts import HERE, Link, Shape, quote
from .race import Result

RELATIONS = {"at least": operator.ge, "at most": operator.le, "above": operator.gt, "below": operator.lt}


@dataclass
class Figure:
    way: str
    what: str
    value: float | None
    target: str = ""
    # None without a target, or without a value.
    is_reached: bool | None = None

    def cells(self) -> list[str]:
        verdict = {True: "reached", False: "MISSED", None: ""}[self.is_reached]
        return [self.way, self.what, "not measured" if self.value is None else f"{self.value:g}", self.target, verdict]


@dataclass
class Findings:
    figures: list[Figure] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str = ""


def rate(result: Result) -> float:
    """In bytes a second."""
    return float(result["bytes"] / result["seconds"])


@dataclass
class Trial:
    options: argparse.Namespace
    user: str
    shape: Shape
    course: Course
    findings: Findings

    @property
    def link(self) -> Link:
        return self.course.link

    @property
    def ways(self) -> list[Contender]:
        return [way for way in ways.every_way(self.options.param) if way.name in self.options.ways]

    @cached_property
    def round_trip_ms(self) -> float:
        if not self.link.is_real:
            return self.shape.round_trip_ms
        # The kernel has timed the ssh connection through which commands reach the far host.
        sockets = self.link.near.run(f"ss -Htin dst {self.link.far.address}")
        if not (times_ms := re.findall(r"minrtt:([\d.]+)", sockets)):
            raise RuntimeError(f"ssh has no direct connection to {self.link.far.address}")
        measured = min(map(float, times_ms))
        self.state("link", "round trip, ms", measured)
        return measured

    @cached_property
    def capacity(self) -> float:
        """What the link gives, in bytes a second."""
        if self.options.link_mbit:
            self.findings.notes.append(f"The link was not measured, but taken as {self.options.link_mbit:g} Mbit/s.")
            return float(self.options.link_mbit * 1e6 / 8)
        measured = iperf.capacity(self.link, self.round_trip_ms)
        self.state("link", "iperf3 with BBR, Mbit/s", measured * 8 / 1e6)
        return measured

    @cached_property
    def one_stream(self) -> float:
        return iperf.one_stream(self.link)

    def state(self, way: str, what: str, value: float | None) -> None:
        self.findings.figures.append(Figure(way, what, value and float(f"{value:.4g}")))

    def judge(self, way: str, what: str, value: float | None, relation: str, target: float) -> None:
        self.state(way, what, value)
        figure = self.findings.figures[-1]
        figure.target = f"{relation} {target:g}"
        figure.is_reached = None if value is None else RELATIONS[relation](value, target)

    def owned(self, source: Path) -> Path:
        """The data, or for an ordinary user a copy of their own: only a file's owner may link to it."""
        near = self.link.near
        if not near.launcher:
            return source
        copy = near.scratch / source.name
        if not copy.exists():
            unpack = shlex.join(near.words(f"tar -C {quote(near.scratch)} -x"))
            HERE.run(f"tar -C {quote(source.parent)} -c {quote(source.name)} | {unpack}")
        return copy

    def measure(self, entrants: list[Contender], source: Path, rounds: int = 0) -> list[Result]:
        """Gives the results in the order of the entrants."""
        results = race.measure(self.course, entrants, self.owned(source), rounds or self.options.rounds)
        names = [entrant.name for entrant in entrants]
        results.sort(key=lambda result: names.index(result["name"]))
        self.findings.results += results
        return results

    def chosen_peers(self, peers: list[Contender]) -> list[Contender]:
        chosen = [peer for peer in peers if peer.name.startswith(tuple(self.options.peers))]
        if ways.SYQ in chosen and not all(host.succeeds("command -v syq") for host in (self.link.near, self.link.far)):
            self.findings.notes.append("syq is not installed at both ends, and did not run.")
            chosen.remove(ways.SYQ)
        return chosen

    def run_within_limit(self, peer: Contender, source: Path) -> tuple[Result, Path]:
        """Runs a peer on as much of the data as it moves in about --peer-seconds. Gives that part too."""
        limit = self.options.peer_seconds
        may_be_slow = source.is_file() and (self.shape.round_trip_ms or self.link.is_real)
        sample = data.sample(source, self.one_stream * limit) if may_be_slow else source
        while True:
            [result] = self.measure([peer], sample, rounds=1)
            if sample == source or result["seconds"] > limit / 2:
                return result, sample
            self.findings.results.pop()
            sample = data.sample(source, rate(result) * limit)

    def best_peer_rate(self, peers: list[Contender], source: Path) -> float | None:
        """Each peer runs once, and then the best of them runs all the rounds."""
        heats = [(peer, *self.run_within_limit(peer, source)) for peer in self.chosen_peers(peers)]
        for peer, result, sample in heats:
            if sample != source:
                self.findings.notes.append(
                    f"{peer.name} would take too long, so its rate is that of the first {result['bytes'] / 1e6:.0f} MB."
                )
        if not heats:
            return None
        peer, result, sample = max(heats, key=lambda heat: rate(heat[1]))
        if self.options.rounds > 1:
            [result] = self.measure([peer], sample)
        self.state(peer.name, "the best peer, MB/s", rate(result) / 1e6)
        return rate(result)


@contextmanager
def trial_on(link: Link, options: argparse.Namespace, user: str, shape: Shape, findings: Findings) -> Iterator[Trial]:
    if user == "ordinary":
        link = hosts.as_ordinary_user(link)
    with contenders.course(link, link.far.scratch / "landing") as course:
        yield Trial(options, user, shape, course, findings)
