"""Draws each machine's norm and reduction times as multiples of the floor."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .cases import PASSES, Case
from .report import PEER_TITLES
from .results import Record, Run
from .targets import geometric_mean, grouped, networks, of_suite, over_floor, ratio

_COLOURS = {
    "ck_py": "#0b6bcb",
    "ck_py, allocating as the peers do": "#8fc1f2",
    "best peer": "#b4bac2",
}
_INK, _FAINT_INK = "#1f2328", "#59636e"
_FLOOR_LINE: dict[str, Any] = {"color": _INK, "linewidth": 0.7, "linestyle": (0, (2, 2))}
_MARGIN = 0.006
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text as text keeps the file small
    "svg.hashsalt": "ck_py",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9,
    "text.color": _INK,
    "ytick.color": _INK,
}


@dataclass(frozen=True)
class _Row:
    label: str
    bars: tuple[float | None, ...]  # in the order of _COLOURS
    peer: str


def _row(label: str, records: Sequence[Record]) -> _Row:
    allocating = geometric_mean(ratio(r.against_peers, r.floor_seconds) for r in records)
    bars = (
        geometric_mean(map(over_floor, records)),
        allocating if records[0].allocating_seconds else None,
        geometric_mean(ratio(r.best_peer_seconds, r.floor_seconds) for r in records),
    )
    winners = {record.best_peer for record in records}
    return _Row(label, bars, PEER_TITLES.get(winners.pop(), "") if len(winners) == 1 else "")


def _norm_label(case: Case) -> str:
    return f"{case.row_norm or 'group'} {case.operation}"


def _panels(run: Run) -> dict[str, list[_Row]]:
    totals = grouped(networks(run), lambda case: case.operation)
    panels = {
        f"Batchnorm {operation}": [
            _row(f"{total.case.layout.upper()} {total.case.dtype}", [total])
            for total in totals[operation]
        ]
        for operation in PASSES
        if operation in totals
    }
    if groups := grouped(of_suite(run, "groupnorm", "rownorm"), _norm_label):
        panels["Other norms"] = [_row(label, groups[label]) for label in sorted(groups)]
    reductions = of_suite(run, "reductions", "odd-reductions", "checksum")
    if groups := grouped(reductions, lambda case: case.operation):
        panels["Reductions"] = [_row(*group) for group in groups.items()]
    return panels


def _draw_panel(axes: Axes, title: str, rows: Sequence[_Row], longest: float) -> None:
    height = 0.8 / max(2, *(sum(map(bool, row.bars)) for row in rows))
    for place, row in enumerate(rows):
        bars = [(name, value) for name, value in zip(_COLOURS, row.bars, strict=True) if value]
        for index, (name, value) in enumerate(bars):
            y = place + (index - (len(bars) - 1) / 2) * height
            axes.barh(y, value, height * 0.9, color=_COLOURS[name], linewidth=0)
            axes.text(
                max(value, 1) + longest * 0.025,
                y,
                f"{value:.2f} {row.peer if name == 'best peer' else ''}".strip(),
                va="center_baseline",
                size=8,
                color=_COLOURS[name] if name == "ck_py" else _FAINT_INK,
                weight="bold" if name == "ck_py" else "normal",
            )
    axes.axvline(1, **_FLOOR_LINE)
    axes.set(xlim=(0, longest * 1.5), ylim=(len(rows) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title(title, loc="left", size=9.5, color=_FAINT_INK)


def _draw_machine(band: SubFigure, title: str, panels: dict[str, list[_Row]]) -> None:
    band.suptitle(title, x=_MARGIN, ha="left", size=11, weight="bold")
    labels = {name: [row.label for row in rows] for name, rows in panels.items()}
    previous = None
    for column, (name, rows) in enumerate(panels.items(), 1):
        # Panels with the same rows share their labels and their scale.
        alike = [row for other in panels if labels[other] == labels[name] for row in panels[other]]
        axes = band.add_subplot(1, len(panels), column)
        _draw_panel(axes, name, rows, max(bar or 1 for row in alike for bar in row.bars))
        axes.set_yticks(range(len(rows)), labels[name])
        axes.tick_params(labelleft=labels[name] != previous)
        previous = labels[name]


def _draw_heading(head: SubFigure, rows: Sequence[_Row]) -> None:
    title = "Time as a multiple of the memory floor: lower is better"
    note = (
        "Batchnorm: the sum over ResNet-50's 53 layers. "
        "The rest: the geometric mean over shapes, each against its own best peer."
    )
    head.text(_MARGIN, 0.66, title, size=14, weight="bold")
    head.text(_MARGIN, 0.42, note, color=_FAINT_INK)
    keys = [
        Patch(color=colour, label=name)
        for index, (name, colour) in enumerate(_COLOURS.items())
        if any(row.bars[index] for row in rows)
    ]
    floor = Line2D([], [], label="floor: moving the inputs and outputs once", **_FLOOR_LINE)
    head.legend(handles=[*keys, floor], loc="lower left", ncols=4, frameon=False, borderaxespad=0.1)


def _inches(rows: Sequence[_Row]) -> float:
    return 0.7 + sum(0.1 + 0.13 * sum(map(bool, row.bars)) for row in rows)


def draw(runs: Sequence[Run], path: Path) -> bool:
    """Returns whether there was anything to draw."""
    machines = {run.title: panels for run in runs if (panels := _panels(run))}
    if not machines:
        return False
    heights = [0.85, *(max(map(_inches, panels.values())) for panels in machines.values())]
    with matplotlib.rc_context(_STYLE):
        width = max(10, 2.5 * max(map(len, machines.values())))
        figure = Figure(figsize=(width, sum(heights)), layout="constrained")
        head, *bands = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
        lists = [rows for machine in machines.values() for rows in machine.values()]
        _draw_heading(head, [row for rows in lists for row in rows])
        for band, machine in zip(bands, machines.items(), strict=True):
            _draw_machine(band, *machine)
        figure.savefig(path, metadata={"Date": None})
    return True
