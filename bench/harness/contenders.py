"""The programs that race. Each returns only when its copy would survive a power cut."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import daemons, threads
from .hosts import Link, quote

RSYNC_PORT = 24400
SOCAT_PORT = 24401
COPY_PORT = 24700


@dataclass
class Outcome:
    wire_bytes: int | None = None
    latency: dict[str, Any] = field(default_factory=dict)
    # Set if the contender has timed itself.
    seconds: float | None = None
    # For each end, the CPU seconds of each thread.
    thread_seconds: dict[str, threads.ThreadSeconds] = field(default_factory=dict)
    # What a competing flow carried meanwhile.
    neighbour_bytes_per_second: float | None = None


@dataclass(frozen=True)
class Course:
    """A link with its servers running. Copies land in folders under `landing`."""

    link: Link
    landing: Path
    key_file: Path
    receiver: daemons.Daemon


@dataclass(frozen=True)
class Lap:
    """A contender that is ready. Only `go` is timed."""

    go: Callable[[], Outcome]
    copy: Path
    other_copies: tuple[Path, ...] = ()
    # Brings the copy to where it can be checked.
    collect: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Contender:
    name: str
    # "default" for pts as it comes, "fixed" for one of its fixed levels, "variant" for its other settings, or "peer".
    kind: str
    prepare: Callable[[Course, Path, Path], AbstractContextManager[Lap]]


@contextmanager
def course(link: Link, landing: Path) -> Iterator[Course]:
    key, key_file, rsync_conf = daemons.new_key(), link.near.scratch / "set.key", link.far.scratch / "rsyncd.conf"
    link.near.run(f"umask 077; echo {key} > {quote(key_file)}")
    module = f"use chroot = no\n[landing]\npath = {landing}\nread only = no\n"
    link.far.run(f'{{ [ "$(id -u)" != 0 ] || printf "uid = 0\\ngid = 0\\n"; echo {quote(module)}; }} > {rsync_conf}')
    rsyncd = f"rsync --daemon --no-detach --address={link.far.address} --port={RSYNC_PORT} --config={rsync_conf}"
    with (
        daemons.home(link.far, key, "ENCRYPTION=off", landing, COPY_PORT) as receiver,
        receiver.running(),
        link.far.serving(rsyncd, RSYNC_PORT),
    ):
        yield Course(link, landing, key_file, receiver)


def pts_copy(name: str, kind: str, params: str = "", backend: str = "auto") -> Contender:
    @contextmanager
    def prepare(course: Course, source: Path, folder: Path) -> Iterator[Lap]:
        pinning = "off" if "CPU_AFFINITY=off" in params else "auto"
        course.receiver.configure(f"IO_BACKEND={backend},CPU_AFFINITY={pinning}")
        options = f"--json --key {quote(course.key_file)} --param {quote(f'IO_BACKEND={backend},{params}')}"
        command = f"pts copy {options} {quote(source)} pts://{course.link.far.address}:{COPY_PORT}/{folder.name}/"
        yield Lap(lambda: Outcome(json.loads(course.link.near.run(command))["wire_bytes"]), folder / source.name)

    return Contender(name, kind, prepare)


def pts_daemon(name: str, params: str = "", subordinates: int = 1) -> Contender:
    """From the data appearing in the master's DATA_DIR until `pts wait` returns."""

    @contextmanager
    def prepare(course: Course, source: Path, folder: Path) -> Iterator[Lap]:
        key = daemons.new_key()
        far = course.link.far
        # Each subordinate may listen on the ports just after its own, one for each sender.
        ports = [daemons.PORT + 10 * number for number in range(subordinates)]
        with ExitStack() as stack:
            targets = ",".join(f"{far.address}:{port}" for port in ports)
            master = stack.enter_context(daemons.home(course.link.near, key, f"SUBORDINATES={targets},{params}"))
            replicas = [stack.enter_context(daemons.home(far, key, "", folder / str(port), port)) for port in ports]
            master.host.run(f"cp -al {quote(source)} {quote(master.home)}")
            for end in (*replicas, master):
                stack.enter_context(end.running())
            master.pts("wait")
            outcome = Outcome(thread_seconds={"master": {}, "subordinate": {}})

            def go() -> Outcome:
                (master.home / source.name).rename(master.data / source.name)
                master.pts("wait")
                return outcome

            copy, *other_copies = (replica.data / source.name for replica in replicas)
            with (
                threads.accounting(master, outcome.thread_seconds["master"]),
                threads.accounting(replicas[0], outcome.thread_seconds["subordinate"]),
            ):
                yield Lap(go, copy, tuple(other_copies))
            statuses = [master.status(), replicas[0].status()]
            outcome.wire_bytes = statuses[0]["subordinates"][0]["wire_bytes"]
            outcome.latency = {key: of for status in statuses for key, of in status["latency"].items() if of["count"]}

    return Contender(name, "variant", prepare)


def rsync(name: str, options: str, then_sync: bool = False) -> Contender:
    """Against an rsync daemon, which spares it the cost of ssh."""

    @contextmanager
    def prepare(course: Course, source: Path, folder: Path) -> Iterator[Lap]:
        def go() -> Outcome:
            target = f"rsync://{course.link.far.address}:{RSYNC_PORT}/landing/{folder.name}/"
            course.link.near.run(f"rsync -a {options} {quote(source)} {target}")
            if then_sync:
                course.link.far.run(f"sync -f {quote(folder)}")
            return Outcome()

        yield Lap(go, folder / source.name)

    return Contender(name, "peer", prepare)


def pipe(name: str, pack: str = "", unpack: str = "") -> Contender:
    """Through socat, unencrypted. A directory goes as a tar stream."""

    @contextmanager
    def prepare(course: Course, source: Path, folder: Path) -> Iterator[Lap]:
        near, far, copy = course.link.near, course.link.far, folder / source.name
        socat = "socat -u -b 1048576"
        if source.is_dir():
            read = [f"tar -C {quote(source.parent)} -c {quote(source.name)}", pack]
            write = f"| tar -C {quote(folder)} -x; sync -f {quote(folder)}"
        else:
            read = [f"{pack} < {quote(source)}"] if pack else []
            write = f"> {quote(copy)}; sync {quote(copy)} {quote(folder)}"
        send = " | ".join(filter(None, [*read, f"{socat} - TCP:{far.address}:{SOCAT_PORT}"]))
        receive = " | ".join(filter(None, [f"{socat} TCP-LISTEN:{SOCAT_PORT},bind={far.address},reuseaddr -", unpack]))
        with far.listening(f"{receive} {write}", SOCAT_PORT) as finish:

            def go() -> Outcome:
                near.run(send if read else f"{send} < {quote(source)}")
                finish()
                return Outcome()

            yield Lap(go, copy)

    return Contender(name, "peer", prepare)


def fixed(codec: str, level: int) -> Contender:
    return pts_copy(f"pts copy, {codec} {level}", "fixed", f"COMPRESSION_CODEC={codec},COMPRESSION_LEVEL={level}")


DEFAULT = pts_copy("pts copy", "default")
DAEMON = pts_daemon("ptsd")
UNCOMPRESSED = pts_copy("pts copy, level 0", "fixed", "COMPRESSION_LEVEL=0")
LEVELS = [UNCOMPRESSED, fixed("lz4", 1), fixed("deflate", 1), *(fixed("zstd", level) for level in (1, 3, 6))]
LEVELS += [fixed("columnar", level) for level in (1, 3, 7)]
VARIANTS = [
    pts_copy("pts copy, 1 sender", "variant", "SENDER_THREADS=1"),
    pts_copy("pts copy, 4 senders, 4 compressors", "variant", "SENDER_THREADS=4,COMPRESSION_THREADS=4"),
    pts_copy("pts copy, unpinned", "variant", "CPU_AFFINITY=off"),
    pts_copy("pts copy, epoll", "variant", backend="epoll"),
]
IN_CLEAR = [
    pts_copy(f"pts copy, level 0, clear, {backend}", "variant", "COMPRESSION_LEVEL=0,ENCRYPTION=off", backend)
    for backend in ("io_uring", "epoll")
]
RSYNC = rsync("rsync --fsync", "--fsync")
RSYNC_THEN_SYNC = rsync("rsync, sync -f", "", then_sync=True)
SOCAT = pipe("socat")
PLAIN_PEERS = [RSYNC, RSYNC_THEN_SYNC, SOCAT]
PEERS = [
    *PLAIN_PEERS,
    *(rsync(f"rsync --fsync, {codec}", f"--fsync -z --zc={codec}") for codec in ("zstd", "lz4")),
    *(pipe(f"zstd -T0 {level}", f"zstd -T0 {level}", "zstd -d") for level in ("-1", "-3", "-6", "-9", "--adapt")),
    pipe("lz4", "lz4", "lz4 -d"),
    pipe("pigz -1", "pigz -1", "pigz -d"),
]
