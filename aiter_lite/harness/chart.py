"""Draws a run as SVG: a row for each shape and a panel for each size, with every time on a logarithmic axis."""

import math
import textwrap
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from aiter_lite.harness import comparison
from aiter_lite.harness.comparison import Grid, Point, Run

PANELS, AXIS, RATIO, ROW, MARGIN = 4, 150, 54, 18, 14  # panels side by side, and then pixels
LETTER = 7  # pixels that a letter takes, at most on average
INK, FAINT, STRIPE, WIN, LOSS = "#1f2328", "#6e7781", "#f3f5f7", "#9ec5f4", "#cf222e"
DOT, DIAMOND, TRIANGLE = "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0", "M-4.5 0L0-4.5 4.5 0 0 4.5z", "M-4.5 4L0-4.5 4.5 4z"
# A path around the origin, its fill and its outline. Shapes differ too, for readers who see few colours.
MARKS = {
    "floor": ("M0-7V7", "none", INK),
    "torch": ("M-3-3L3 3M-3 3L3-3", "none", FAINT),
    "gemm": ("M-3-3H3V3H-3z", "none", FAINT),
    "two_calls": (DOT, "none", "#0969da"),
    "vllm": (DIAMOND, "#e69f00", "none"),
    "sglang": (TRIANGLE, "#009e73", "none"),
    "vllm+sglang": (DIAMOND, "none", "#e69f00"),
    "sglang+vllm": (TRIANGLE, "none", "#009e73"),
    "flashinfer": (DIAMOND, "#8250df", "none"),
    "sglang+flashinfer": (TRIANGLE, "none", "#8250df"),
    "aiter_lite": (DOT, "#0969da", "none"),  # last, so on top
}


def as_svg(run: Run) -> str:
    grids = comparison.grids(run)
    points = [point for grid in grids.values() for row in grid.values() for point in row.values()]
    left = 2 * MARGIN + LETTER * max(len(shape) for grid in grids.values() for shape in grid)
    width = left + PANELS * (AXIS + RATIO)
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "12"})
    _add(svg, "title", "The time of aiter_lite beside torch and its peers")
    _add(svg, "rect", width="100%", height="100%", rx=6, fill="#fff")  # its own page, so any theme can show it
    drawn = [name for name in MARKS if any(name in _times(point) for point in points)]
    x, y = MARGIN, MARGIN + 10
    for name in reversed(drawn):
        _add(svg, "use", href=f"#m{list(MARKS).index(name)}", x=x + 4, y=y - 4)
        _add(svg, "text", name, x=x + 14, y=y, fill=INK)
        x += 34 + LETTER * len(name)
    for title, grid in grids.items():
        sizes = sorted({size for row in grid.values() for size in row}, key=lambda size: (len(size), size))
        for first in range(0, len(sizes), PANELS):
            y = _section(svg, title, grid, sizes[first : first + PANELS], left, y + 2 * ROW)
    notes = [
        "Microseconds a call, so left is faster. The figure is our speed over the best peer's, or in brackets over "
        "torch's if no peer ran or torch won. Losses are red.",
        comparison.CACHED * any(point.cached for point in points),
        comparison.header(run),
        run.get("command", ""),
    ]
    y += ROW // 2
    for line in (line for note in notes for line in textwrap.wrap(note, (width - 2 * MARGIN) // LETTER)):
        _add(svg, "text", line, x=MARGIN, y=(y := y + ROW - 2), fill=FAINT)
    definitions = _add(svg, "defs")
    for name in drawn:
        path, fill, stroke = MARKS[name]
        _add(definitions, "path", id=f"m{list(MARKS).index(name)}", d=path, fill=fill, stroke=stroke, stroke_width=1.4)
    svg.attrib |= {"width": str(width), "height": str(y + MARGIN), "viewBox": f"0 0 {width} {y + MARGIN}"}
    ElementTree.indent(svg, "")
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def _section(svg: Element, title: str, grid: Grid, sizes: list[str], left: int, top: int) -> int:
    """Returns where it ends."""
    _add(svg, "text", title, x=MARGIN, y=top, fill=INK, font_weight="bold")
    middles = {shape: top + ROW * (number + 2) - 4 for number, shape in enumerate(grid)}
    for number, (shape, y) in enumerate(middles.items()):
        if number % 2 == 0:
            width = left - MARGIN + len(sizes) * (AXIS + RATIO) - 8
            _add(svg, "rect", x=MARGIN, y=y - ROW // 2, width=width, height=ROW, fill=STRIPE)
        _add(svg, "text", shape, x=MARGIN + 2, y=y + 4, fill=INK)
    bottom = max(middles.values()) + ROW // 2
    for number, size in enumerate(sizes):
        panel = _add(svg, "g", transform=f"translate({left + number * (AXIS + RATIO)})", text_anchor="middle")
        _add(panel, "text", size, x=AXIS // 2, y=top + ROW - 1, fill=INK)
        _panel(panel, {middles[shape]: row[size] for shape, row in grid.items() if size in row}, top + ROW + 5, bottom)
    return bottom + ROW - 4


def _panel(panel: Element, points: dict[int, Point], top: int, bottom: int) -> None:
    times = [us for point in points.values() for us in _times(point).values()]
    least, most = min(times) / 1.3, max(times) * 1.3

    def place(us: float) -> float:
        return round(AXIS * math.log(us / least) / math.log(most / least), 1)

    steps = (1,) if most / least > 200 else (1, 3) if most / least > 12 else (1, 2, 5)
    for tick in (step * 10.0**power for power in range(-2, 9) for step in steps):
        if least <= tick <= most:
            _add(panel, "path", d=f"M{place(tick)} {top}V{bottom}", stroke="#d0d7de")
            _add(panel, "text", f"{tick:.9g}", x=place(tick), y=bottom + 12, fill=FAINT, font_size=10)
    for y, point in points.items():
        peer = comparison.best_peer(point.times)
        ours, rival = point.times["aiter_lite"], point.times[peer or "torch"]
        # Torch is no peer, but losing to it is a loss.
        if point.times["torch"] < min(ours, rival):
            peer, rival = None, point.times["torch"]
        lost = rival < ours or point.mismatch
        _add(panel, "path", d=f"M{place(ours)} {y}H{place(rival)}", stroke=LOSS if lost else WIN, stroke_width=3)
        for number, name in enumerate(MARKS):
            if us := _times(point).get(name):
                _add(panel, "use", href=f"#m{number}", x=place(us), y=y)
        if point.floor and point.cached:
            _add(panel, "text", "*", x=round(place(point.floor) - 5, 1), y=y + 2, fill=INK)
        ratio = f"{rival / ours:.{2 if rival < 9.9 * ours else 0}f}x"
        label = "wrong" if point.mismatch else ratio if peer else f"({ratio})"
        style = {"fill": LOSS, "font_weight": "bold"} if lost else {"fill": INK}
        _add(panel, "text", label, x=AXIS + RATIO // 2 - 6, y=y + 4, **style)


def _times(point: Point) -> dict[str, float]:
    return point.times | ({"floor": point.floor} if point.floor else {})


def _add(parent: Element, tag: str, text: str | None = None, /, **attributes: object) -> Element:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, named)
    element.text = text
    return element
