"""Pairs of directories, `old` and `new`, that differ as real data does from one day to the next."""

import random
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from . import data, postgres
from .hosts import HERE, quote

BYTES = 300 << 20
PAGE_BYTES = 8192


def pair(name: str, make_old: Callable[[Path], object], change: Callable[[Path], object]) -> Path:
    """`change` gets a copy of what `make_old` has made."""

    def make(top: Path) -> None:
        (top / "old").mkdir(parents=True)
        make_old(top / "old")
        HERE.run(f"cp -a {quote(top / 'old')} {quote(top / 'new')}; sleep 1")
        change(top / "new")

    return data.cached(f"update-{name}", make)


def rows() -> list[bytes]:
    with data.tpch("lineitem").open("rb") as text:
        return text.readlines(BYTES)


def write_noise(top: Path) -> None:
    HERE.run(f"head -c {BYTES} /dev/urandom > {quote(top / 'file')}")


def write_rows(top: Path) -> None:
    (top / "dump-1.tbl").write_bytes(b"".join(rows()))


def database() -> Path:
    def make(top: Path) -> None:
        cluster = top / "cluster"
        top.mkdir()
        postgres.create(cluster, scale=20)
        HERE.run(f"cp -a {quote(cluster / 'base')} {quote(top / 'old')}; sleep 1")
        with postgres.running(cluster) as options:
            postgres.owner().run(f"pgbench -t 400 {options}")
        HERE.run(f"cp -a {quote(cluster / 'base')} {quote(top / 'new')}; rm -r {quote(cluster)}")

    return data.cached("update-postgres", make)


def export() -> Path:
    def insert_rows(top: Path) -> None:
        chance = random.Random(1)
        changed = rows()
        for _ in range(200):
            changed.insert(chance.randrange(len(changed)), b"%d|" % chance.randrange(10**9) + chance.choice(changed))
        (top / "dump-1.tbl").write_bytes(b"".join(changed))

    return pair("export", write_rows, insert_rows)


def pages() -> Path:
    def rewrite_pages(top: Path) -> None:
        chance = random.Random(2)
        with (top / "file").open("r+b") as file:
            for page in chance.sample(range(BYTES // PAGE_BYTES), BYTES // PAGE_BYTES // 100):
                file.seek(page * PAGE_BYTES)
                file.write(chance.randbytes(PAGE_BYTES))

    return pair("pages", write_noise, rewrite_pages)


def dumps() -> Path:
    def write_next_dump(top: Path) -> None:
        chance = random.Random(3)
        changed = rows()
        for index in chance.sample(range(len(changed)), len(changed) // 100):
            fields = changed[index].split(b"|")
            fields[5] = b"%.2f" % chance.uniform(1, 10**5)
            changed[index] = b"|".join(fields)
        (top / "dump-2.tbl").write_bytes(b"".join(changed))

    return pair("dumps", write_rows, write_next_dump)


def unrelated() -> Path:
    return pair("unrelated", write_noise, write_noise)


def sqlite() -> Path:
    def fill(top: Path) -> None:
        with closing(sqlite3.connect(top / "file.db")) as connection, connection:
            connection.execute("create table item(id integer primary key, tag integer, row text)")
            connection.execute("create index by_tag on item(tag)")
            tagged = ((len(row) * 7919 + number % 1000, row) for number, row in enumerate(rows()[:1_000_000]))
            connection.executemany("insert into item(tag, row) values (?, ?)", tagged)

    def update(top: Path) -> None:
        with closing(sqlite3.connect(top / "file.db")) as connection, connection:
            connection.execute("update item set tag = tag + 1, row = row || 'x' where id % 2003 = 0")

    return pair("sqlite", fill, update)


def archive() -> Path:
    def pack(top: Path, options: str = "") -> None:
        HERE.run(f"tar -C {quote(data.small_files(20_000))} --sort=name {options} -cf {quote(top / 'file.tar')} .")

    return pair("archive", pack, lambda top: pack(top, "--exclude='*77.tbl'"))


def image() -> Path:
    """A virtual machine's disk: ext4 with this host's headers and libraries, and then a day's logs and edits."""

    def mounted(top: Path, script: str) -> None:
        place = quote(top.parent / "mount")
        HERE.run(f"mkdir {place}; mount -o loop {quote(top / 'disk')} {place}")
        try:
            HERE.run(f"cd {place}; {script}")
        finally:
            HERE.run(f"umount {place}; rmdir {place}")

    def install(top: Path) -> None:
        HERE.run(f"truncate -s 1G {quote(top / 'disk')}; mkfs.ext4 -q {quote(top / 'disk')}")
        mounted(top, "cp -a /usr/include /usr/lib/postgresql /etc .")

    def run_for_a_day(top: Path) -> None:
        edit = "find include -name 'a*.h' -exec sed -i '1i /* edited */' {} +"
        mounted(top, f"{edit}; rm -r etc/ssl; head -c 5MB {quote(data.tpch('orders'))} > log")

    return pair("image", install, run_for_a_day)


def source_tree() -> Path:
    """This project, and this project 40 commits before."""

    def check_out(top: Path, commit: str) -> None:
        HERE.run(f"git -C {quote(Path(__file__).parents[2])} archive {commit} | tar -xC {quote(top)}")

    return pair("source", lambda top: check_out(top, "HEAD~40"), lambda top: check_out(top, "HEAD"))
