"""The two ends of a benchmark: network namespaces on this machine, or this machine and one over ssh."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
TARGET = CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target")
PROGRAMS = TARGET / "release"
IPERF_PORT = 24500


def quote(value: object) -> str:
    return shlex.quote(str(value))


def until(holds: Callable[[], object], seconds: float = 60, pause: float = 0.02) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up after {seconds} s")
        time.sleep(pause)


@dataclass(frozen=True)
class Host:
    # Words that run one shell command, given as the next word, on the host.
    shell: tuple[str, ...]
    address: str
    scratch: Path
    programs: Path = PROGRAMS

    def words(self, script: str) -> list[str]:
        script = f"set -e; PATH={quote(self.programs)}:$PATH:/usr/sbin:/sbin; {script}"
        return [*self.shell, f"exec bash -o pipefail -c {quote(script)}"]

    def run(self, script: str) -> str:
        done = subprocess.run(self.words(script), capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if done.returncode:
            raise RuntimeError(f"`{script}` failed with {done.returncode}: {done.stderr.strip()}")
        return done.stdout

    def succeeds(self, script: str) -> bool:
        return subprocess.run(self.words(script), capture_output=True, stdin=subprocess.DEVNULL).returncode == 0

    @contextmanager
    def serving(self, command: str, port: int | None = None) -> Iterator[int]:
        """Runs a server for the length of the block, and gives its process id."""
        words = self.words(f"echo $$; exec {command} >/dev/null 2>>{quote(self.scratch / 'servers.log')}")
        # Ctrl-C must not reach an ssh, whose end would leave the server running.
        with subprocess.Popen(
            words, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, start_new_session=True
        ) as process:
            assert process.stdout
            pid = int(process.stdout.readline())
            try:
                if port:
                    until(lambda: self.run(f"ss -Hltn sport = :{port}"))
                yield pid
            finally:
                if process.poll() is None:
                    self.succeeds(f"kill {pid}")

    @contextmanager
    def listening(self, script: str, port: int) -> Iterator[Callable[[], None]]:
        """Starts a script that serves one connection, and gives a function that waits for its end."""
        with subprocess.Popen(self.words(script), stdin=subprocess.DEVNULL, start_new_session=True) as process:

            def finish() -> None:
                if process.wait():
                    raise RuntimeError(f"`{script}` failed")

            try:
                until(lambda: self.run(f"ss -Hltn sport = :{port}"))
                yield finish
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGTERM)


HERE = Host(("sh", "-c"), "127.0.0.1", Path("/var/tmp"))


@dataclass(frozen=True)
class Shape:
    """A link. Without a rate, it is left as it is."""

    mbit: int | None = None
    round_trip_ms: int = 0


@dataclass(frozen=True)
class Link:
    near: Host
    far: Host
    # Whether the ends are two machines.
    is_real: bool = False

    def set_rate(self, mbit: int) -> None:
        # A burst of 4 ms keeps the rate exact, and a short queue keeps the delay honest.
        burst = max(mbit * 500, 70_000)
        for host in (self.near, self.far):
            host.run(f"tc qdisc replace dev wire root tbf rate {mbit}mbit burst {burst} latency 20ms")

    def iperf(self, seconds: int = 3) -> float:
        """What one TCP stream carries, in bytes a second."""
        with self.far.serving(f"iperf3 -s -p {IPERF_PORT}", IPERF_PORT):
            report = self.near.run(f"iperf3 -J -O 1 -t {seconds} -p {IPERF_PORT} -c {self.far.address}")
        return float(json.loads(report)["end"]["sum_received"]["bits_per_second"]) / 8


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="pts-bench-", dir=parent) as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@contextmanager
def delay_line(near: Host, far: Host, one_way_ms: int) -> Iterator[None]:
    """Joins the hosts through tap devices and wirefilter, which needs nothing of the kernel."""
    for host in (near, far):
        host.run("ip tuntap add dev wire mode tap; ip link set wire txqueuelen 10000 up")
    plugs = [host.scratch / "plug" for host in (near, far)]
    with ExitStack() as stack:

        def start(host: Host, command: str) -> None:
            # These programs run until their input closes.
            words, quiet = host.words(f"exec {command}"), subprocess.DEVNULL
            process = stack.enter_context(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet))
            stack.callback(process.kill)

        for host, plug in zip((near, far), plugs, strict=True):
            start(host, f"vde_switch --hub --tap wire --sock {quote(plug)}")
            until((plug / "ctl").exists, 5)
        start(HERE, f"wirefilter -v {quote(plugs[0])}:{quote(plugs[1])} -d {one_way_ms}")
        yield


@contextmanager
def namespaces(shape: Shape, parent: Path) -> Iterator[Link]:
    with ExitStack() as stack:
        hosts = []
        for side in (1, 2):
            name = f"pts-bench-{os.getpid()}-{side}"
            HERE.run(f"ip netns add {name}; ip -n {name} link set lo up")
            stack.callback(HERE.run, f"ip netns delete {name}")
            shell = ("nsenter", f"--net=/run/netns/{name}", *HERE.shell)
            hosts.append(Host(shell, f"192.0.2.{side}", stack.enter_context(scratch_folder(parent))))
        near, far = hosts
        if shape.round_trip_ms:
            stack.enter_context(delay_line(near, far, shape.round_trip_ms // 2))
        else:
            near.run(f"ip link add wire type veth peer name wire netns {name}")
        for host in hosts:
            host.run(f"ip addr add {host.address}/24 dev wire; ip link set wire up")
        link = Link(near, far)
        if shape.mbit:
            link.set_rate(shape.mbit)
        yield link


@contextmanager
def over_ssh(ssh: list[str], destination: str, parent: Path) -> Iterator[Link]:
    """This machine and another of the same kind, to which the programs are copied."""
    with scratch_folder(TARGET) as here:
        # One connection is shared, so that a command costs a round trip and not a login.
        shell = (*ssh, "-o", "ControlMaster=auto", "-o", "ControlPersist=10", "-S", "/tmp/pts-bench-%C", destination)
        address, there = Host(shell, "", parent).run(f"echo $SSH_CONNECTION; mktemp -d -p {quote(parent)}").splitlines()
        far = Host(shell, address.split()[2], Path(there), Path(there))
        try:
            HERE.run(
                f"tar -C {quote(PROGRAMS)} -c pts ptsd ptsconfigure | {shlex.join(far.words(f'tar -C {there} -x'))}"
            )
            yield Link(Host(HERE.shell, address.split()[0], here), far, is_real=True)
        finally:
            far.run(f"rm -rf {quote(there)}")


@contextmanager
def journalled_disk(host: Host, gigabytes: int) -> Iterator[Path]:
    image, mount = host.scratch / "disk.image", host.scratch / "disk"
    host.run(f"mkdir {quote(mount)}; fallocate -l {gigabytes}G {quote(image)}")
    host.run(f"mkfs.ext4 -q -E nodiscard,lazy_itable_init=0,lazy_journal_init=0 {quote(image)}")
    HERE.run(f"mount -o loop {quote(image)} {quote(mount)}")
    try:
        yield mount
    finally:
        with suppress(RuntimeError):
            HERE.run(f"umount -l {quote(mount)}")
        image.unlink()


def require(*commands: str) -> None:
    missing = [name for name in commands if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")]
    if missing:
        raise SystemExit(f"missing: {', '.join(missing)}; bench/README.md lists the packages")


def build() -> None:
    words = ["cargo", "build", "--quiet", "--release", "--locked", "--bins", "--examples"]
    subprocess.run(words, cwd=CHECKOUT, check=True)
