"""The two ends of a benchmark: network namespaces on this machine, or this machine and one over ssh."""

import argparse
import itertools
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
TARGET = CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target")
PROGRAMS = TARGET / "release"
NETWORK = "192.0.2"
ONWARD_NETWORK = "198.51.100"
NAMESPACE_NUMBERS = itertools.count(1)
# nobody, with the locked memory that older distributions give a user.
AS_ORDINARY_USER = "prlimit --memlock=65536 setpriv --reuid=65534 --regid=65534 --clear-groups"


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
    # Words that go before every command, to change its user.
    launcher: str = ""

    @property
    def shares_our_files(self) -> bool:
        return self.shell[-2:] == ("sh", "-c")

    @property
    def privileged(self) -> "Host":
        """The same host, as the user who started the benchmark."""
        return replace(self, launcher="")

    def words(self, script: str) -> list[str]:
        script = f"set -e; PATH={quote(self.programs)}:$PATH:/usr/sbin:/sbin; {script}"
        return [*self.shell, f"exec {self.launcher} bash -o pipefail -c {quote(script)}"]

    def run(self, script: str) -> str:
        done = subprocess.run(self.words(script), capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if done.returncode:
            raise RuntimeError(f"`{script}` failed with {done.returncode}: {done.stderr.strip()}")
        return done.stdout

    def timed(self, script: str) -> tuple[float, str]:
        """The script's seconds and output. The host's own clock leaves out the time that it takes to reach the host."""
        began, *output, ended = self.run(f"date +%s.%N; {script}; echo; date +%s.%N").splitlines()
        return float(ended) - float(began), "\n".join(output)

    def succeeds(self, script: str) -> bool:
        return subprocess.run(self.words(script), capture_output=True, stdin=subprocess.DEVNULL).returncode == 0

    @contextmanager
    def serving(self, command: str, port: int | None = None, log: Path | None = None) -> Iterator[int]:
        """Runs a server for the length of the block, and gives its process id."""
        words = self.words(f"echo $$; exec {command} >/dev/null 2>>{quote(log or self.scratch / 'servers.log')}")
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
    loss_percent: float = 0

    def __str__(self) -> str:
        mbit = self.mbit or 0
        rate = f"{mbit / 1000:g} Gbit/s" if mbit >= 1000 else f"{mbit} Mbit/s" if mbit else "unshaped"
        delay = f"{self.round_trip_ms} ms" if self.round_trip_ms else "no delay"
        return f"{rate}, {delay}" + (f", {self.loss_percent:g}% loss" if self.loss_percent else "")


@dataclass(frozen=True)
class Link:
    near: Host
    far: Host
    # Whether the ends are two machines.
    is_real: bool = False

    def set_rate(self, mbit: int) -> None:
        for host in (self.near, self.far):
            limit_rate(host, mbit)


def limit_rate(host: Host, mbit: int, device: str = "wire") -> None:
    # A burst of 4 ms keeps the rate exact, and a short queue keeps the delay honest.
    burst = max(mbit * 500, 70_000)
    host.run(f"tc qdisc replace dev {device} root tbf rate {mbit}mbit burst {burst} latency 20ms")


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="pts-bench-", dir=parent) as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@contextmanager
def wan_link(shape: Shape, namespace_paths: list[str]) -> Iterator[None]:
    """Joins two namespaces through bench/link, which needs no netem in the kernel."""
    options = f"--mbit={shape.mbit} --round-trip-ms={shape.round_trip_ms} --loss-percent={shape.loss_percent}"
    # A real link does not wait for a core.
    words = HERE.words(f"exec nice -n -15 wan-link {shlex.join(namespace_paths)} {options}")
    # The link runs until its input closes.
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout
        if not process.stdout.readline():
            raise RuntimeError("wan-link did not start; it is built from bench/link, and needs /dev/net/tun")
        yield


def use_stock_tcp(host: Host, network: str = NETWORK, device: str = "wire") -> None:
    """Gives a namespace the TCP that most hosts have, whatever this machine's is: Linux's buffer limits, and CUBIC."""
    host.run("sysctl -q net.ipv4.tcp_rmem='4096 131072 6291456' net.ipv4.tcp_wmem='4096 16384 4194304'")
    if not host.succeeds("sysctl net.ipv4.tcp_congestion_control=cubic"):
        # A namespace's default must be one that the machine allows to all users, as reno always is. A route's need not.
        host.run("sysctl -q net.ipv4.tcp_congestion_control=reno")
        host.succeeds(f"ip route replace {network}.0/24 dev {device} congctl cubic")


@contextmanager
def namespaces(shape: Shape, parent: Path, network: str = NETWORK) -> Iterator[Link]:
    with ExitStack() as stack:
        hosts = []
        paths = []
        for side in (1, 2):
            name = f"pts-bench-{os.getpid()}-{next(NAMESPACE_NUMBERS)}"
            HERE.run(f"ip netns add {name}; ip -n {name} link set lo up")
            stack.callback(HERE.run, f"ip netns delete {name}")
            paths.append(f"/run/netns/{name}")
            shell = ("nsenter", f"--net={paths[-1]}", *HERE.shell)
            hosts.append(Host(shell, f"{network}.{side}", stack.enter_context(scratch_folder(parent))))
        near, far = hosts
        if shape.round_trip_ms:
            stack.enter_context(wan_link(shape, paths))
        else:
            near.run(f"ip link add wire type veth peer name wire netns {name}")
        for host in hosts:
            host.run(f"ip addr add {host.address}/24 dev wire; ip link set wire up")
        link = Link(near, far)
        if shape.round_trip_ms:
            for host in hosts:
                use_stock_tcp(host, network)
        elif shape.mbit:
            link.set_rate(shape.mbit)
        yield link


@contextmanager
def beyond(middle: Host, shape: Shape) -> Iterator[Host]:
    """A third namespace, which `middle` reaches over a link of its own."""
    with namespaces(shape, TARGET, ONWARD_NETWORK) as link:
        namespace = middle.shell[1].removeprefix("--net=")
        link.near.run(f"ip link set wire down; ip link set wire name onward; ip link set onward netns {namespace}")
        middle.run(f"ip addr add {link.near.address}/24 dev onward; ip link set onward up")
        try:
            if shape.round_trip_ms:
                use_stock_tcp(middle, ONWARD_NETWORK, "onward")
            elif shape.mbit:
                limit_rate(middle, shape.mbit, "onward")
            yield link.far
        finally:
            middle.run(f"ip link set onward netns {link.near.shell[1].removeprefix('--net=')}")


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


def as_ordinary_user(link: Link) -> Link:
    """The same link, with commands run by nobody wherever they would be run by root."""

    def demoted(host: Host) -> Host:
        if host.run("id -u").strip() != "0":
            return host
        host.run(f"chown 65534:65534 {quote(host.scratch)}")
        ordinary = replace(host, launcher=f"{AS_ORDINARY_USER} env -C / HOME={quote(host.scratch)}")
        if not ordinary.succeeds(f"test -w {quote(host.scratch)} -a -x {quote(host.programs / 'pts')}"):
            raise SystemExit(f"nobody cannot reach {host.scratch}; set CARGO_TARGET_DIR to a folder that all can enter")
        return ordinary

    return replace(link, near=demoted(link.near), far=demoted(link.far))


def add_remote_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remote", metavar="[USER@]HOST", help="the far end, reached by ssh without a password")
    parser.add_argument("--ssh", default="ssh", help="the ssh command and its options")
    parser.add_argument("--remote-dir", type=Path, default=Path("/var/tmp"), help="a folder on the disk to write to")


def chosen_link(options: argparse.Namespace, shape: Shape) -> AbstractContextManager[Link]:
    """The real link to --remote as it is, or else namespaces with a link of this shape."""
    if options.remote:
        return over_ssh(shlex.split(options.ssh), options.remote, options.remote_dir)
    return namespaces(shape, TARGET)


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
    if os.environ.get("PTS_BENCH_NO_BUILD"):
        return
    cargo = ["cargo", "build", "--quiet", "--release", "--locked", f"--target-dir={TARGET}"]
    for what in (["--bins", "--examples"], ["--manifest-path=bench/link/Cargo.toml"]):
        subprocess.run([*cargo, *what], cwd=CHECKOUT, check=True)
