"""Turns results into a page of tables and charts."""

import os
import platform
import re
from pathlib import Path
from typing import Any

COLOURS = {"default": "#0b5cad", "variant": "#6fa8dc", "fixed": "#b7d3ee", "peer": "#9a9a9a"}
Results = dict[str, Any]


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, Linux {platform.release()}"


def best(race: Results, kind: str) -> Results | None:
    return next((result for result in race["final"] if result["kind"] == kind), None)


def table(rows: list[list[str]]) -> list[str]:
    return ["| " + " | ".join(row) + " |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]] + [""]


def summary(races: list[Results]) -> list[str]:
    rows = [["Race", "`pts copy`, MB/s", "Best peer", "× best peer", "× best fixed level", "iperf3", "dd"]]
    for race in races:
        ours, peer, fixed = (best(race, kind) for kind in ("default", "peer", "fixed"))
        if ours:
            rate, limits = ours["mb_per_second"], race["limits_mb_per_second"]
            over = [f"{rate / other['mb_per_second']:.2f}" if other else "" for other in (peer, fixed)]
            named = f"{peer['name']}: {peer['mb_per_second']}" if peer else ""
            rows.append([race["name"], str(rate), named, *over, *(str(limits.get(of, "")) for of in ("iperf3", "dd"))])
    return table(rows)


def details(results: list[Results], iperf3: float | None) -> list[str]:
    rows = [["Contender", "MB/s", "CPU s/GB", "Ratio on the wire", "Wire against iperf3", "Seconds"]]
    for result in results:
        ratio = result["bytes"] / result["wire_bytes"] if result["wire_bytes"] else None
        share = f"{result['mb_per_second'] / ratio / iperf3:.0%}" if ratio and iperf3 else ""
        figures = [str(result[key]) for key in ("name", "mb_per_second", "cpu_seconds_per_gb")]
        runs = " ".join(f"{seconds:.2f}" for seconds in result["all_seconds"])
        rows.append([*figures, f"{ratio:.2f}" if ratio else "", share, runs])
    return table(rows)


def charts(races: list[Results], folder: Path) -> list[str]:
    from matplotlib.figure import Figure

    def panels(count: int) -> tuple[Figure, list[Any]]:
        rows = (count + 1) // 2
        figure = Figure(figsize=(12, 2.1 * rows + 0.3), layout="constrained")
        axes = [figure.add_subplot(rows, min(count, 2), place + 1) for place in range(count)]
        for panel in axes:
            panel.spines[["top", "right"]].set_visible(False)
            panel.invert_yaxis()
        return figure, axes

    figures = {}
    for name, key, unit in (("throughput", "mb_per_second", "MB/s"), ("cpu", "cpu_seconds_per_gb", "CPU s/GB")):
        figures[name], axes = panels(len(races))
        for race, panel in zip(races, axes, strict=True):
            names, values, kinds = ([result[field] for result in race["final"]] for field in ("name", key, "kind"))
            panel.bar_label(panel.barh(names, values, color=[COLOURS[kind] for kind in kinds]), padding=3)
            panel.set_title(f"{race['name']} ({unit})", fontsize=10, loc="left")
            panel.margins(x=0.12)
    timed = [(race["name"], result["latency"]) for race in races for result in race["final"] if result["latency"]]
    if timed:
        figures["latency"], axes = panels(len(timed))
        figures["latency"].set_figheight(1.5 * figures["latency"].get_figheight())
        for (name, stages), panel in zip(timed, axes, strict=True):
            for key, marker in (("p50", "o"), ("p99", "s"), ("max", "|")):
                times = [max(stage[f"{key}_us"], 1) / 1000 for stage in stages.values()]
                panel.scatter(times, list(stages), marker=marker, label=key)
            panel.set_xscale("log")
            panel.set_title(f"ptsd, {name} (ms)", fontsize=10, loc="left")
        axes[-1].legend(loc="upper left", bbox_to_anchor=(1, 1))
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=80)
    return [f"![{name}]({name}.png)\n" for name in figures]


def write(results: Results, folder: Path) -> None:
    races = results["races"]
    method = f"Written by `bench/run` on {results['hardware']}. Rates are medians of the runs listed."
    lines = ["# Transfer benchmark", "", method, "", *summary(races), *charts(races, folder)]
    for race in races:
        iperf3 = race["limits_mb_per_second"].get("iperf3")
        lines += [f"## {race['name']}", "", *details(race["final"], iperf3)]
        if race["heats"]:
            lines += [f"Heats, once each on {race['heats'][0]['bytes'] / 1e6:.0f} MB:", ""]
            lines += details(race["heats"], iperf3)
    (folder / "README.md").write_text("\n".join(lines))
