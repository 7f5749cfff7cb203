"""The tables and charts of compare.py."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

BLUE, ORANGE, GREEN, GREY = "#1f4fa8", "#c2571a", "#1d7d58", "#66708a"


@dataclass
class Row:
    name: str
    ms: float
    peer: str
    peer_ms: float
    counters: dict[str, float] = field(default_factory=dict)

    @property
    def speed_up(self) -> float:
        return self.peer_ms / self.ms


def figure(value: float) -> str:
    return "" if value == 0 else f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def table(rows: list[list[str]]) -> str:
    """Leaves out the columns that are empty."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    lines = ["| " + " | ".join(row) + " |" for row in zip(*columns, strict=True)]
    return "\n".join([lines[0], "|" + "---|" * len(columns), *lines[1:], "", ""])


def svg(width: int, height: int, parts: list[str]) -> str:
    return (
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' font-family='sans-serif' "
        "font-size='12' fill='#1c2330'><rect width='100%' height='100%' fill='#fff'/>\n"
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def label(x: float, y: float, words: str, anchor: str = "start", colour: str = "#1c2330") -> str:
    return f"<text x='{x:.0f}' y='{y:.0f}' text-anchor='{anchor}' fill='{colour}'>{words}</text>"


def line(points: list[tuple[float, float]], colour: str, width: float = 1) -> str:
    places = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f"<polyline points='{places}' fill='none' stroke='{colour}' stroke-width='{width}'/>"


def speed_up_chart(rows: list[Row], title: str) -> str:
    """Bars from 1, on a logarithmic scale."""
    bottom = 34 + 18 * len(rows)

    def x_of(ratio: float) -> float:
        return 260 + 80 * math.log2(ratio)

    parts = [label(10, 18, f"Speed-up over the best peer: {title}")]
    for tick in (0.5, 1, 2, 4, 8, 16):
        parts += [line([(x_of(tick), 28), (x_of(tick), bottom)], GREY if tick == 1 else "#e3e6ee")]
        parts += [label(x_of(tick), bottom + 14, f"{tick}x", "middle")]
    for i, row in enumerate(rows):
        y, end = 41 + 18 * i, x_of(row.speed_up)
        parts += [
            label(170, y + 4, row.name, "end"),
            line([(x_of(1), y), (end, y)], BLUE if row.speed_up >= 1 else ORANGE, 12),
        ]
        parts += [label(max(end, x_of(1)) + 5, y + 4, f"{row.speed_up:.2f}")]
    return svg(680, bottom + 24, parts)


def density_chart(chosen: dict[str, list[tuple[float, float]]], dense_ms: float) -> str:
    def place(density: float, ms: float) -> tuple[float, float]:
        return 60 + 160 * (math.log10(density) + 3), 250 - 100 * math.log10(ms / 0.1)

    parts = [label(10, 18, "Milliseconds, forward and backward, by the share of pairs in the pattern")]
    for density in (0.001, 0.01, 0.1, 1):
        x = place(density, 1)[0]
        parts += [line([(x, 40), (x, 290)], "#e3e6ee"), label(x, 306, f"{100 * density:g}%", "middle")]
    for ms in (0.1, 1, 10):
        parts += [line([place(0.001, ms), place(1, ms)], "#e3e6ee"), label(52, place(1, ms)[1] + 4, str(ms), "end")]
    series = {"dense cuDNN": [(0.001, dense_ms), (1, dense_ms)], **chosen}
    for i, ((name, points), colour) in enumerate(zip(series.items(), (GREY, ORANGE, GREEN, BLUE), strict=False)):
        parts += [line([place(*point) for point in points], colour, 2), label(555, 120 + 18 * i, name, colour=colour)]
    return svg(680, 320, parts)


class Results:
    """They are saved as they come, so a long comparison can be made in parts."""

    def __init__(self, folder: Path, device: str) -> None:
        self.stem = folder / device
        path = self.stem.with_suffix(".json")
        self.all: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {"rows": {}}

    def keep(self, key: str, value: object) -> None:
        self.all[key] = value
        self.stem.parent.mkdir(parents=True, exist_ok=True)
        self.stem.with_suffix(".json").write_text(json.dumps(self.all, indent=1))

    def add(self, rows: list[Row]) -> None:
        for row in rows:
            print(f"{row.name}: {figure(row.ms)} ms, {row.peer} {figure(row.peer_ms)} ms", flush=True)
            self.keep("rows", self.all["rows"] | {row.name: asdict(row)})

    def write_report(self) -> str:
        title, flops, bandwidth = self.all["setting"]
        rows = [Row(**row) for row in self.all["rows"].values()]
        text = f"{title}. Ceilings: {figure(flops / 1e12)} TFLOP/s in a product, "
        text += f"{figure(bandwidth / 1e9)} GB/s in a copy.\n\n"
        cells = [
            [
                "Workload",
                "ms",
                "Peer",
                "Its ms",
                "Speed-up",
                "Of ceiling",
                "MiB",
                "Its MiB",
                "Planning ms",
                "Deterministic",
            ]
        ]
        for row in rows:
            known = {
                key: row.counters.get(key, 0)
                for key in ("flops", "bytes", "peak_MiB", "peer_MiB", "plan_ms", "deterministic_ms")
            }
            share = 1000 * (known["flops"] / flops + known["bytes"] / bandwidth) / row.ms
            cells.append([row.name, figure(row.ms), row.peer, figure(row.peer_ms), f"{row.speed_up:.2f}"])
            cells[-1] += [f"{share:.0%} {'product' if known['flops'] else 'copy'}" if share else ""]
            cells[-1] += [figure(known[key] if known[key] > 0.05 else 0) for key in ("peak_MiB", "peer_MiB", "plan_ms")]
            cells[-1] += [f"{known['deterministic_ms'] / row.ms:.2f}x" if known["deterministic_ms"] else ""]
        if rows:
            text += table(cells)
            self.stem.with_suffix(".svg").write_text(speed_up_chart(rows, title))
        text += self.cusparse_table() if "cusparse" in self.all else ""
        text += self.dispatch_table() if "dispatch" in self.all else ""
        text += self.sweep_table() if "sweep" in self.all else ""
        self.stem.with_suffix(".md").write_text(text)
        return text

    def cusparse_table(self) -> str:
        times = self.all["cusparse"]
        cells = [["Matrix", "sddmm µs", "cuSPARSE", "Speed-up", "spmm µs", "cuSPARSE", "Speed-up"]]
        ratios: dict[str, list[float]] = {"sddmm": [], "spmm": []}
        for matrix in dict.fromkeys(key.split("/")[1] for key in times):
            cells.append([matrix])
            for op, found in ratios.items():
                own, peer = (
                    1000 * times[f"beside_cusparse/{matrix}/{op}/{who}/forward"] for who in ("lacuna", "cusparse")
                )
                found.append(peer / own)
                cells[-1] += [figure(own), figure(peer), f"{peer / own:.2f}"]
        for title, summary in (("Geometric mean", statistics.geometric_mean), ("Median", statistics.median)):
            sddmm, spmm = (f"{summary(found):.2f}" for found in ratios.values())
            cells.append([title, "", "", sddmm, "", "", spmm])
        return table(cells)

    def sweep_table(self) -> str:
        """The median, and the mixes on which Lacuna does worst."""
        ratios = {name: own / peer for name, (own, peer) in self.all["sweep"].items()}
        cells = [["Mix", "ms", "SDPA ms", "Lacuna's time over SDPA's"]]
        for name in sorted(ratios, key=ratios.__getitem__, reverse=True)[:10]:
            cells.append(
                [" ".join(name.split("/")[2:-1]), *map(figure, self.all["sweep"][name]), f"{ratios[name]:.2f}"]
            )
        return table([*cells, ["Median of all", "", "", f"{statistics.median(ratios.values()):.2f}"]])

    def dispatch_table(self) -> str:
        dense_ms, sweep = self.all["dispatch"]
        points: dict[tuple[str, float], dict[str, float]] = {}
        for key, (ms, choice) in sweep.items():
            _, family, density, kernel, _ = key.split("/")
            points.setdefault((family, float(density)), {}).update(
                {kernel: ms} | ({"chosen": ms} if kernel == choice else {})
            )
        chosen: dict[str, list[tuple[float, float]]] = {}
        shares = sorted({key[1] for key in points})
        cells = {"Pattern": ["Pattern", *(f"{100 * share:g}%" for share in shares)]}
        for (family, share), times in sorted(points.items()):
            if "_" not in family:  # Those with a shape in their name are not beside the dense time.
                chosen.setdefault(family, []).append((share, times["chosen"]))
            row = cells.setdefault(family, [family, *[""] * len(shares)])
            row[1 + shares.index(share)] = f"{times['chosen'] / min(times.values()):.2f}"
        self.stem.with_name("density.svg").write_text(density_chart(chosen, dense_ms))
        return table(list(cells.values()))
