"""ptsd on a host, set up with the real commands."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .hosts import HERE, Host, Link, quote, until

PORT = 24573
ETCD_PORT = 24479
# What a parameter that is not set means. A new home has AUTO for both.
IBM_DEFAULTS = "COMPRESSION_LEVEL=0,SENDER_THREADS=1"


@dataclass
class Daemon:
    host: Host
    home: Path
    data: Path
    pid: int = 0

    def pts(self, arguments: str) -> str:
        return self.host.run(f"pts --home {quote(self.home)} {arguments}")

    def configure(self, params: str) -> None:
        self.host.run(f"ptsconfigure --home {quote(self.home)} -param {quote(params)} {'-reload' * bool(self.pid)}")

    def status(self) -> Any:  # noqa: ANN401
        return json.loads(self.pts("status --json"))

    @contextmanager
    def running(self, launcher: str = "") -> Iterator["Daemon"]:
        try:
            with self.host.serving(f"{launcher} ptsd --home {quote(self.home)}") as self.pid:
                until(lambda: self.host.succeeds(f"pts --home {quote(self.home)} status"))
                yield self
        finally:
            self.pid = 0

    def peak_resident_mib(self) -> float:
        return int(self.host.run(f"grep VmHWM /proc/{self.pid}/status").split()[1]) / 1024

    def cpu_seconds(self) -> float:
        ticks = self.host.run(f"cat /proc/{self.pid}/stat").rpartition(")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def home(host: Host, key: str, params: str, data: Path | None = None, port: int = PORT) -> Iterator[Daemon]:
    """A home that is set up and not yet running."""
    place = Path(host.run(f"mktemp -d -p {quote(host.scratch)}").strip())
    daemon = Daemon(host, place, data or place / "data")
    try:
        host.run(
            f"echo {key} | ptsconfigure --home {quote(place)} -init -key /dev/stdin; mkdir -p {quote(daemon.data)}"
        )
        daemon.configure(f"PORT={port},DATA_DIR={daemon.data},{params}")
        yield daemon
    finally:
        host.privileged.run(f"rm -rf {quote(place)} {quote(daemon.data)}")


@contextmanager
def etcd(host: Host, folder: Path) -> Iterator[str]:
    """A cluster of one member. Gives its URL."""
    url = f"http://{host.address}:{ETCD_PORT}"
    peer_url = f"http://127.0.0.1:{ETCD_PORT + 1}"
    clients = f"--listen-client-urls {url} --advertise-client-urls {url}"
    peers = f"--listen-peer-urls {peer_url} --initial-advertise-peer-urls {peer_url}"
    with host.serving(
        f"etcd {clients} {peers} --initial-cluster default={peer_url} --data-dir {quote(folder)}", ETCD_PORT
    ):
        yield url


def new_key() -> str:
    return HERE.run("pts keygen").strip()


@contextmanager
def pair(link: Link, params: str = "", both: str = "", data: Path | None = None) -> Iterator[tuple[Daemon, Daemon]]:
    """A master with `params` and its subordinate, not yet running."""
    key = new_key()
    with (
        home(link.near, key, f"SUBORDINATES={link.far.address}:{PORT},{params},{both}") as master,
        home(link.far, key, both, data) as replica,
    ):
        yield master, replica


@contextmanager
def running_pair(
    link: Link, params: str = "", both: str = "", data: Path | None = None
) -> Iterator[tuple[Daemon, Daemon]]:
    with pair(link, params, both, data) as (master, replica), replica.running(), master.running():
        master.pts("wait")
        yield master, replica


@contextmanager
def pool_of_one(server: Host, client: Host) -> Iterator[tuple[Daemon, Daemon]]:
    """Gives a running worker with etcd beside it, and a home on `client` that uses that pool."""
    key, folder = new_key(), Path(server.run(f"mktemp -d -p {quote(server.scratch)}").strip())
    with (
        etcd(server, folder) as url,
        home(client, key, f"POOL={url}") as user,
        home(server, key, f"POOL={url},ADVERTISE={server.address}") as worker,
        worker.running(),
    ):
        until(lambda: [of["state"] for of in json.loads(worker.pts("pool status --json"))["workers"]] == ["up"])
        # One worker can keep no spare copy.
        worker.pts("pool set COPIES=0")
        yield worker, user
