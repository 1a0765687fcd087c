"""The page of `inspect`: the verdict, its causes, and a drawing of the network."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from onnxopt.html_report import wording
from onnxopt.html_report.markup import Markup, note_row, page, row, shortened, table, tag
from onnxopt.html_report.network_rows import Lanes, Row, lanes_of, rows_of
from onnxopt.pipeline.report import InspectReport

_LANE, _DOT = 14, 15  # pixels: a lane's width, and how far down its row a dot lies
_LONGEST_NAME = 60
_STYLE = """
body { max-width: 72rem; } .verdict { font-size: 1.1rem; font-weight: 600; }
.band { border-left: 4px solid transparent; padding: 0 .6rem; font-size: .875rem;
  --dot: var(--ink); }
.ours { --dot: var(--s0); } .theirs { --dot: var(--s1); }
.ours, .theirs { border-color: var(--dot);
  background: color-mix(in srgb, var(--dot) 9%, var(--paper)); }
.line { display: flex; min-height: 30px; } .lanes { position: relative; flex: none; }
.lanes svg { position: absolute; height: 100%; min-width: 0; overflow: visible; }
.lanes path, .lanes line { stroke: var(--faint); stroke-width: 1.5; fill: none; }
.lanes circle { fill: var(--dot); stroke: var(--dot); stroke-width: 2; }
.lanes .hollow { fill: var(--paper); }
.line > :last-child { flex: 1; min-width: 0; padding: 4px 0; }
.line h3 { font-size: inherit; margin: 0; color: var(--dot); }
summary { display: flex; flex-wrap: wrap; gap: 0 .8rem; cursor: pointer; }
summary b { flex: 0 0 8.5rem; } .chips { flex: 1 1 14rem; }
.chip { display: inline-block; margin: 0 .25rem 2px 0; padding: 0 .35rem; line-height: 1.35;
  border: 1px solid var(--line); border-radius: 4px; background: var(--paper); }
.minor { color: var(--faint); } .root { border-color: var(--dot); font-weight: 600; }
details ul { margin: .2rem 0 .4rem; padding-left: 1.2rem; color: var(--faint); }
"""


def network_page(report: InspectReport) -> str:
    """Return the page."""
    body = [tag("p", report.verdict, class_=f"verdict {wording.TONES[report.outlook]}")]
    body += [tag("p", warning, class_="warn") for warning in report.warnings]
    if report.crossings:
        body.append(tag("p", wording.crossing_traffic(report.crossings)))
    if report.kv_cache:
        body.append(tag("p", wording.cache_traffic(report.kv_cache), class_="warn"))
    if archs := wording.archs(report):
        body.append(tag("p", f"Compiled for {archs}.", class_="faint"))
    if report.causes:
        titles = ("operators", "why they fall back", "nodes", "others that follow", "arithmetic")
        body += [tag("h2", "Falls back to ONNX Runtime"), table(titles, (2, 3, 4), _causes(report))]
    legend = (
        "Blue runs on the GPU, and orange falls back to ONNX Runtime. A row in a region is one "
        "kernel with the nodes that it fused; a hollow dot needs no launch. Click a row for names."
    )
    body += [tag("h2", "The network"), tag("p", legend, class_="faint"), *_bands(report)]
    return page("onnxopt inspect", *body, style=_STYLE)


def _causes(report: InspectReport) -> Iterator[Markup]:
    for cause in report.causes:
        counts = (f"{len(cause.nodes):,}", f"{len(cause.followers):,}", wording.share(cause))
        yield row((", ".join(cause.operators), cause.reason, *counts), (2, 3, 4))
        yield from (note_row(advice, 5, "warn") for advice in cause.advice)


def _bands(report: InspectReport) -> Iterator[Markup]:
    rows = rows_of(report)
    lanes = lanes_of(rows)
    width = _LANE * (2 + max((each.own for each in lanes), default=0))

    def line(drawing: Sequence[Markup], content: Markup) -> Markup:
        picture = tag("div", tag("svg", *drawing), class_="lanes", style=f"width: {width}px")
        return tag("div", picture, content, class_="line")

    def band_of(pair: tuple[Row, Lanes]) -> tuple[str, str]:
        if region := pair[0].region:
            return "ours", region.name
        return ("theirs", "ONNX Runtime fallback") if pair[0].nodes else ("", "")

    for (style, title), group in itertools.groupby(zip(rows, lanes, strict=True), band_of):
        members, lines = list(group), []
        if title:
            above = sorted({*members[0][1].sources, *members[0][1].passing})
            lines.append(line([_down(lane) for lane in above], tag("h3", title)))
        lines += [line(_drawing(*member), _content(report, member[0])) for member in members]
        yield tag("section", *lines, class_=f"band {style}")


def _x(lane: int) -> int:
    return _LANE * lane + _LANE // 2


def _down(lane: int, start: int = 0) -> Markup:
    return tag("line", x1=_x(lane), y1=start, x2=_x(lane), y2="100%")


def _drawing(item: Row, lanes: Lanes) -> list[Markup]:
    x = _x(lanes.own)
    lines = [_down(lane) for lane in lanes.passing]
    lines += [tag("path", d=f"M{_x(n)} 0Q{_x(n)} {_DOT} {x} {_DOT}") for n in lanes.sources]
    if lanes.goes_on:
        lines.append(_down(lanes.own, _DOT))
    is_free = item.step is not None and not item.step.launches
    return [*lines, tag("circle", cx=x, cy=_DOT, r=4, class_="hollow" if is_free else "")]


def _content(report: InspectReport, item: Row) -> Markup:
    if step := item.step:
        nodes = list(zip(step.operators, step.nodes, strict=True))
        chips = [_chip(*node) for node in nodes] or [_faint("part of a later step")]
        facts = [f"{op_type}: {name}" for op_type, name in nodes]
        facts += [f"makes {name}" for name in (step.output, *step.side_outputs) if name]
        title = step.kernel or _faint("no launch")
        return _details(title, chips, _dimensions(step.shape), facts)
    if item.nodes:
        cause = report.causes[item.nodes[0].cause]
        roots = set(cause.nodes)
        chips = [_chip(n.op_type, n.name, is_root=n.name in roots) for n in item.nodes]
        facts = [f"{node.op_type} {node.name}: {node.reason}" for node in item.nodes]
        return _details("falls back", chips, shortened(cause.reason, 2 * _LONGEST_NAME), facts)
    (name,) = (*item.reads, *item.makes)
    role, shape = ("output", "") if item.reads else ("input", _dimensions(report.shapes[name]))
    return tag("div", tag("b", role), f" {shortened(name, _LONGEST_NAME)} ", _faint(shape))


def _details(title: str, chips: Sequence[Markup], remark: str, facts: Sequence[str]) -> Markup:
    summary = tag("summary", tag("b", title), tag("span", *chips, class_="chips"), _faint(remark))
    return tag("details", summary, tag("ul", *(tag("li", fact) for fact in facts)))


def _chip(op_type: str, name: str, *, is_root: bool = False) -> Markup:
    short = wording.operator(op_type)
    style = "root" if is_root else "minor" if short != op_type else ""
    return tag("span", short, class_=f"chip {style}".strip(), title=name)


def _faint(text: str) -> Markup:
    return tag("span", text, class_="faint")


def _dimensions(shape: Sequence[int]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, shape))
