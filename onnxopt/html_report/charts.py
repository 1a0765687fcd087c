"""The speed-up and roofline charts, as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxopt.benchmark.roofline import Ceilings
from onnxopt.html_report.markup import Markup, shortened, tag

_WIDTH = 960
_LABEL_WIDTH = 370
_LABEL_CHARACTERS = 48
_ROW_HEIGHT = 22


@dataclass(frozen=True)
class Point:
    """Work that took `seconds`."""

    label: str
    operations: int
    bytes_moved: int
    seconds: float


class _LogScale:
    """Maps positive numbers to pixels, over whole powers of ten."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self._low = math.floor(math.log10(min(values)))
        self._high = max(math.ceil(math.log10(max(values))), self._low + 1)
        self._start, self._end = start, end
        self.least, self.most = 10.0**self._low, 10.0**self._high

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self._low) / (self._high - self._low)
        return self._start + share * (self._end - self._start)

    def ticks(self) -> list[float]:
        steps = (1, 2, 5) if self._high - self._low <= 3 else (1,)
        decades = [10.0**power for power in range(self._low, self._high)]
        return [*(step * decade for decade in decades for step in steps), self.most]


def _svg(title: str, height: int, *children: Markup) -> Markup:
    box = f"0 0 {_WIDTH} {height}"
    return tag(
        "div", tag("svg", *children, viewBox=box, role="img", aria_label=title), class_="scroll"
    )


def _text(text: str, x: float, y: float, anchor: str = "start", style: str = "") -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor, class_=style)


def _mark(series: int, x: float, y: float, hint: str) -> Markup:
    """Return a circle, a square or a triangle, so that colour is not the only cue."""
    outline = ("m-5,0a5,5 0 1 0 10,0a5,5 0 1 0-10,0", "m-4,-4h8v8h-8z", "m0,-6l6,10h-12z")[series]
    return tag("path", tag("title", hint), d=f"M{x:.1f},{y:.1f}{outline}", class_=f"s{series}")


def speedup_chart(series: Sequence[str], rows: Sequence[tuple[str, Mapping[str, float]]]) -> Markup:
    """Plot each row's speed-ups, for up to three `series`, around the line where we draw."""
    top, bottom = 34, 34 + _ROW_HEIGHT * len(rows)
    values = [value for _, speedups in rows for value in speedups.values()]
    x = _LogScale([1, *values], _LABEL_WIDTH + 14, _WIDTH - 30)

    def parts() -> Iterator[Markup]:
        for index, name in enumerate(series):
            left = _LABEL_WIDTH + 14 + 180 * index
            yield from (_mark(index, left, 14, name), _text(name, left + 12, 18))
        for tick in x.ticks():
            style = "rule" if tick == 1 else "grid"
            yield tag("line", x1=x(tick), x2=x(tick), y1=top, y2=bottom, class_=style)
            yield _text(f"{tick:,g}x", x(tick), bottom + 16, "middle", "faint")
        for index, (label, speedups) in enumerate(rows):
            y = top + _ROW_HEIGHT * (index + 0.5)
            yield tag("line", x1=x(x.least), x2=x(x.most), y1=y, y2=y, class_="grid")
            text = _text(shortened(label, _LABEL_CHARACTERS), _LABEL_WIDTH, y + 4, "end")
            yield tag("g", tag("title", label), text)
            for name, value in speedups.items():
                yield _mark(series.index(name), x(value), y, f"{label}, {name}: {value:.2f}x")

    return _svg("Speed-up on a logarithmic scale", bottom + 26, *parts())


def roofline(points: Iterable[Point], ceilings: Ceilings | None) -> Iterator[Markup]:
    """Yield the chart under its heading and caption, if there is anything to plot."""
    plotted = [
        point for point in points if point.operations and point.bytes_moved and point.seconds
    ]
    if not plotted or ceilings is None:
        return
    caption = (
        f"The slope is the measured copy bandwidth, {ceilings.bytes_per_second / 1e9:,.0f} GB/s"
    )
    if peak := ceilings.operations_per_second:
        caption += f", and the top is the data sheet's int8 peak, {peak / 1e12:,.0f} TOPS"
    yield tag("h2", "Roofline")
    yield tag("p", f"{caption}. Point at a mark to see its name.", class_="faint")
    yield _roofline_chart(plotted, ceilings)


def _roofline_chart(points: Sequence[Point], ceilings: Ceilings) -> Markup:
    """Plot tera-operations per second against operations per byte, under the GPU's ceilings."""
    left, right, top, bottom = 70, _WIDTH - 30, 16, 380
    slope = ceilings.bytes_per_second / 1e12
    peak = (ceilings.operations_per_second or math.inf) / 1e12
    ridge = [peak / slope] if peak < math.inf else []
    places = [(p.operations / p.bytes_moved, p.operations / p.seconds / 1e12) for p in points]
    around_ridge = [factor * at for at in ridge for factor in (0.5, 1.25)]
    x = _LogScale([place[0] for place in places] + around_ridge, left, right)
    roof = [(at, min(at * slope, peak)) for at in (x.least, *ridge, x.most)]
    y = _LogScale([place[1] for place in places + roof], bottom, top)

    def parts() -> Iterator[Markup]:
        for tick in x.ticks():
            yield tag("line", x1=x(tick), x2=x(tick), y1=top, y2=bottom, class_="grid")
            yield _text(f"{tick:,g}", x(tick), bottom + 16, "middle", "faint")
        for tick in y.ticks():
            yield tag("line", x1=left, x2=right, y1=y(tick), y2=y(tick), class_="grid")
            yield _text(f"{tick:,g}", left - 6, y(tick) + 4, "end", "faint")
        yield _text("operations per byte", (left + right) / 2, bottom + 36, "middle")
        title = _text("tera-operations per second", -(top + bottom) / 2, 14, "middle")
        yield tag("g", title, transform="rotate(-90)")
        outline = " ".join(f"{x(at):.1f},{y(height):.1f}" for at, height in roof)
        yield tag("polyline", points=outline, class_="rule")
        for point, (intensity, rate) in zip(points, places, strict=True):
            share = ceilings.floor_seconds(point.operations, point.bytes_moved) / point.seconds
            yield _mark(0, x(intensity), y(rate), f"{point.label}: {share:.0%} of the roofline")

    return _svg("Roofline", bottom + 46, *parts())
