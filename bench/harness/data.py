"""The files that are moved. They are made once, and kept in the build directory."""

import random
from collections.abc import Callable
from pathlib import Path

from .hosts import HERE, PROGRAMS, TARGET, quote

FOLDER = TARGET / "bench-data"


def cached(name: str, make: Callable[[Path], object]) -> Path:
    path, unfinished = FOLDER / name, FOLDER / f"{name}.unfinished"
    if not path.exists():
        HERE.run(f"mkdir -p {quote(FOLDER)}; rm -rf {quote(unfinished)}")
        make(unfinished)
        unfinished.rename(path)
        HERE.run(f"sync -f {quote(path)}")
    return path


def tpch(table: str) -> Path:
    return cached(table, lambda path: HERE.run(f"{quote(PROGRAMS / 'examples/tpch')} {table} > {quote(path)}"))


def noise(megabytes: int) -> Path:
    return cached(f"random-{megabytes}", lambda path: HERE.run(f"head -c {megabytes}MB /dev/urandom > {quote(path)}"))


def repeated(source: Path, times: int) -> Path:
    sources = " ".join([quote(source)] * times)
    return cached(f"{source.name}-x{times}", lambda path: HERE.run(f"cat {sources} > {quote(path)}"))


def head(source: Path, megabytes: int) -> Path:
    command = f"head -c {megabytes}MB {quote(source)}"
    return cached(f"{source.name}-{megabytes}", lambda path: HERE.run(f"{command} > {quote(path)}"))


def write_small_files(top: Path, count: int, sizes: tuple[int, int]) -> None:
    """Pieces of lineitem, 200 to a directory."""
    chance = random.Random(count)
    with tpch("lineitem").open("rb") as text:
        for number in range(count):
            folder = top / f"{number // 200:04}"
            if number % 200 == 0:
                folder.mkdir(parents=True)
            (folder / f"{number:07}.tbl").write_bytes(text.read(chance.randint(*sizes)))


def small_files(count: int) -> Path:
    return cached(f"small-{count}", lambda path: write_small_files(path, count, (200, 8000)))


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in ([path] if path.is_file() else path.rglob("*")) if file.is_file())


def tiny() -> Path:
    return cached("tiny", lambda path: path.write_text("One line.\n"))


def sample(source: Path, most_bytes: float) -> Path:
    """A file, or its start if it is too long. That is a power of two in megabytes, so that few samples pile up."""
    megabytes = 1 << max(0, int(most_bytes / 1e6).bit_length() - 1)
    return source if max(most_bytes, 1e6) >= size_of(source) else head(source, megabytes)
