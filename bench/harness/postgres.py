"""A PostgreSQL server of its own, which listens only on a socket in its directory. It runs as nobody."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from . import data, hosts
from .hosts import HERE, Host, quote, until

SEGMENTS = 8


def owner() -> Host:
    """The shell in which the server's programs run."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    if not programs:
        raise SystemExit("missing: PostgreSQL; bench/README.md lists the packages")
    return replace(HERE, programs=programs, launcher="setpriv --reuid=65534 --regid=65534 --clear-groups env -C /")


def create(folder: Path, scale: int) -> None:
    HERE.run(f"install -d -m 700 -o 65534 -g 65534 {quote(folder)}")
    owner().run(f"initdb -D {quote(folder)}")
    with running(folder) as options:
        owner().run(f"pgbench -i -s {scale} {options}")


@contextmanager
def running(folder: Path) -> Iterator[str]:
    """Gives the options with which a client reaches the server."""
    options = f"-h {quote(folder)} postgres"
    with owner().serving(f"postgres -D {quote(folder)} -k {quote(folder)} -h ''", log=folder / "server.log"):
        until(lambda: owner().succeeds(f"psql -c 'select 1' {options}"))
        yield options


def wal_segments() -> Path:
    """Full segments, as pgbench writes them."""

    def make(top: Path) -> None:
        with hosts.scratch_folder(Path("/var/tmp")) as scratch:
            cluster = scratch / "cluster"
            create(cluster, scale=1)
            HERE.run(f"echo 'wal_keep_size = 1GB' >>{quote(cluster)}/postgresql.conf")
            with running(cluster) as options:
                owner().run(f"pgbench -i -s 8 {options}; psql -c checkpoint {options}")
                owner().run(f"PGOPTIONS='-c synchronous_commit=off' pgbench -c 4 -t 50000 {options}")
            full = sorted((cluster / "pg_wal").glob("0*"), key=lambda path: path.stat().st_mtime)[-SEGMENTS - 1 : -1]
            HERE.run(f"mkdir {quote(top)}; cp {' '.join(map(quote, full))} {quote(top)}")

    return data.cached("wal-segments", make)
