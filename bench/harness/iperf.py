"""What a link gives to plain TCP, by iperf3."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from .hosts import Link, until

PORT = 24500


def server(link: Link, port: int) -> AbstractContextManager[int]:
    return link.far.privileged.serving(f"iperf3 -s -B {link.far.address} -p {port}", port)


def bytes_per_second(link: Link, options: str) -> float:
    with server(link, PORT):
        report = json.loads(link.near.privileged.run(f"iperf3 -J {options} -p {PORT} -c {link.far.address} || true"))
    if "error" in report:
        raise RuntimeError(f"`iperf3 {options}` failed: {report['error']}")
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8


def one_stream(link: Link) -> float:
    """What one stream carries with the host's own congestion control, in bytes a second."""
    return bytes_per_second(link, "-O 1 -t 3")


def capacity(link: Link, round_trip_ms: float) -> float:
    """What enough BBR streams carry once they are up to speed, in bytes a second."""
    # A stream carries 3 MB a round trip on stock buffers, so one for each 20 ms fills a gigabit. More only add loss.
    streams = max(8, int(round_trip_ms / 20))
    start_seconds = math.ceil(max(1, 20 * round_trip_ms / 1000))
    return bytes_per_second(link, f"-C bbr -P {streams} -O {start_seconds} -t 5")


@contextmanager
def cubic_flow(link: Link, port: int) -> Iterator[Callable[[], int]]:
    """One stream that sends for the length of the block. Gives a function that counts its bytes so far."""
    near = link.near.privileged

    def acknowledged_bytes() -> int:
        sockets = near.run(f"ss -Htin dst {link.far.address} dport = :{port}")
        return sum(map(int, re.findall(r"bytes_acked:(\d+)", sockets)))

    with server(link, port), near.serving(f"iperf3 -C cubic -t 0 -p {port} -c {link.far.address}"):
        until(lambda: acknowledged_bytes() > 10_000, pause=0.1)
        yield acknowledged_bytes
