"""The command line of a benchmark that prints one line of JSON for each of its rows."""

import argparse
import json
from collections.abc import Callable, Collection
from typing import Any

from . import hosts
from .hosts import Link, Shape

Figures = dict[str, Any]
# Takes the link and the number of rounds.
Measure = Callable[[Link, int], Figures]


def parse(parser: argparse.ArgumentParser, rows: Collection[str]) -> argparse.Namespace:
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of {', '.join(rows)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each way, for a median (default: 3)")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"there is no row {unknown.pop()}")
    return options


def run(options: argparse.Namespace, rows: dict[str, tuple[Shape, Measure]]) -> None:
    hosts.build()
    for name in options.rows or rows:
        shape, measure = rows[name]
        with hosts.namespaces(shape, hosts.TARGET) as link:
            print(json.dumps({"row": name, "link": str(shape), **measure(link, options.rounds)}), flush=True)


def main(description: str | None, rows: dict[str, tuple[Shape, Measure]]) -> None:
    run(parse(argparse.ArgumentParser(description=description), rows), rows)
