"""Every way in which pts moves data, as contenders with default settings, and the peers that start through ssh.

The data always goes from the near host to the far one. So in a pull the far host is the client.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from . import daemons, sshd, threads
from .contenders import Contender, Course, Lap, Outcome, pts_daemon
from .hosts import Host, quote


def client_and_server(course: Course, pulls: bool) -> tuple[Host, Host]:
    return (course.link.far, course.link.near) if pulls else (course.link.near, course.link.far)


def param_option(params: str) -> str:
    return f"--param {quote(params)}" if params else ""


def timed_copy(client: Host, command: str) -> Outcome:
    seconds, report = client.timed(f"{command} --json")
    return Outcome(json.loads(report)["wire_bytes"], seconds=seconds)


def over_ssh(name: str, params: str, pulls: bool) -> Contender:
    @contextmanager
    def prepare(course: Course, source: Path, folder: Path) -> Iterator[Lap]:
        client, server = client_and_server(course, pulls)
        paths = f"server:{quote(source)} {quote(folder)}/" if pulls else f"{quote(source)} server:{quote(folder)}/"
        with sshd.serving(server, client) as ssh:
            options = f"-e {quote(ssh)} --remote-pts {quote(server.programs / 'pts')} {param_option(params)}"
            yield Lap(lambda: timed_copy(client, f"pts copy {options} {paths}"), folder / source.name)

    return Contender(name, "default", prepare)


def with_daemon(name: str, params: str, pulls: bool = False, counts_threads: bool = False) -> Contender:
    @contextmanager
    def prepare(course: Course, source: Path, folder: Path) -> Iterator[Lap]:
        client, server = client_and_server(course, pulls)
        key = daemons.new_key()
        url = f"pts://{server.address}:{daemons.PORT}/"
        paths = f"{url}{quote(source.name)} {quote(folder)}/" if pulls else f"{quote(source)} {url}"
        with ExitStack() as stack:
            home = stack.enter_context(daemons.home(client, key, "")).home
            daemon = stack.enter_context(daemons.home(server, key, "", None if pulls else folder))
            if pulls:
                server.run(f"cp -al {quote(source)} {quote(daemon.data)}")
            stack.enter_context(daemon.running())
            command = f"pts --home {quote(home)} copy {param_option(params)} {paths}"

            def go_and_count() -> Outcome:
                daemon_threads: threads.ThreadSeconds = {}
                with threads.accounting(daemon, daemon_threads, samples=True):
                    client_threads = threads.parse_sampled(client.run(threads.sampled(command)))
                return Outcome(thread_seconds={"client": client_threads, "daemon": daemon_threads})

            yield Lap(go_and_count if counts_threads else lambda: timed_copy(client, command), folder / source.name)

    return Contender(name, "default", prepare)


def table(name: str, params: str, pulls: bool) -> Contender:
    @contextmanager
    def prepare(course: Course, source: Path, folder: Path) -> Iterator[Lap]:
        client, server = client_and_server(course, pulls)
        put = f"table put bench.table {quote(source)}"
        get = f"table get bench.table {quote(folder / source.name)}"
        with daemons.pool_of_one(server, client) as (worker, user):
            if pulls:
                worker.pts(put)
            command = f"pts --home {quote(user.home)} {get if pulls else put} {param_option(params)}"
            yield Lap(
                lambda: Outcome(seconds=client.timed(command)[0]),
                folder / source.name,
                collect=lambda: pulls or worker.pts(get),
            )

    return Contender(name, "default", prepare)


def every_way(params: str = "") -> list[Contender]:
    return [
        over_ssh("ssh-push", params, pulls=False),
        over_ssh("ssh-pull", params, pulls=True),
        with_daemon("pts-push", params),
        with_daemon("pts-pull", params, pulls=True),
        pts_daemon("ptsd", params),
        table("table-put", params, pulls=False),
        table("table-get", params, pulls=True),
    ]


def peer_over_ssh(name: str, command: str, then_sync: bool) -> Contender:
    """A program that takes rsync's options."""

    @contextmanager
    def prepare(course: Course, source: Path, folder: Path) -> Iterator[Lap]:
        near, far = client_and_server(course, pulls=False)
        program = far.run(f"command -v {command.split()[0]}").strip()
        environment = f"SYQ_NO_UPDATE_CHECK=1 HOME={quote(near.scratch)}"
        with sshd.serving(far, near) as ssh:
            options = f"-a --rsh {quote(ssh)} --rsync-path {quote(program)}"

            def go() -> Outcome:
                seconds, _ = near.timed(f"{environment} {command} {options} {quote(source)} {far.address}:{folder}/")
                return Outcome(seconds=seconds + (far.timed(f"sync -f {quote(folder)}")[0] if then_sync else 0))

            yield Lap(go, folder / source.name)

    return Contender(name, "peer", prepare)


RSYNC_OVER_SSH = peer_over_ssh("rsync --fsync over ssh", "rsync --fsync", then_sync=False)
SYQ = peer_over_ssh("syq, sync -f", "syq rsync", then_sync=True)
