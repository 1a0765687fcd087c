"""Build HTML in which every string is text, unless it was made here."""

from __future__ import annotations

import html
from collections.abc import Collection, Iterable, Sequence

from onnxopt.workloads.messages import printable

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5b6575; --line: #dde1e8;
  --paper: #fff; --good: #146c43; --bad: #b42318; --warn: #8a5a00;
  --s0: #0072b2; --s1: #d55e00; --s2: #009e73; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --faint: #9aa4b5; --line: #323a48;
  --paper: #14181f; --good: #5fd39a; --bad: #ff8a7d; --warn: #e9b949;
  --s0: #56b4e9; --s1: #ffa25e; --s2: #3fd0a5; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 100rem; margin: 0 auto; padding: 1.5rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; margin: 0 0 .5rem; } h2 { font-size: 1.15rem; margin: 2rem 0 .4rem; }
p { margin: .3rem 0; } .faint { color: var(--faint); } .warn { color: var(--warn); }
.good { color: var(--good); font-weight: 600; } .bad { color: var(--bad); font-weight: 600; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-size: .875rem; }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; overflow-wrap: normal; }
th { color: var(--faint); vertical-align: bottom; } td { border-top: 1px solid var(--line); }
td:first-child { overflow-wrap: anywhere; min-width: 14rem; } td span { white-space: nowrap; }
.number { text-align: right; font-variant-numeric: tabular-nums; }
td.number { white-space: nowrap; }
.note td { border: 0; padding: 0 .6rem .3rem 1.6rem; }
svg { display: block; width: 100%; min-width: 44rem; max-width: 62rem; font-size: 12px; }
svg text { fill: var(--ink); } svg .faint { fill: var(--faint); }
.grid { stroke: var(--line); } .rule { stroke: var(--ink); stroke-width: 1.5; fill: none; }
.s0 { fill: var(--s0); } .s1 { fill: var(--s1); } .s2 { fill: var(--s2); }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, *children: str, **attributes: str | float) -> Markup:
    """Return an element. In attribute names `_` stands for `-`, and `class_` for `class`."""
    settings = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape(value)}"'
        for key, value in attributes.items()
        if value != ""
    )
    return Markup(f"<{name}{settings}>{''.join(map(_escape, children))}</{name}>")


def _escape(value: str | float) -> str:
    if not isinstance(value, str):
        return f"{round(value, 1):g}"
    return value if isinstance(value, Markup) else html.escape(printable(value))


def shortened(name: str, most: int) -> str:
    """Return a name with its middle left out, if it is too long."""
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def row(cells: Sequence[str], numeric: Collection[int], *, cell: str = "td") -> Markup:
    """Return a table's row, in which the cells at the positions `numeric` align right."""
    tags = (
        tag(cell, content, class_="number" if column in numeric else "")
        for column, content in enumerate(cells)
    )
    return tag("tr", *tags)


def note_row(text: str, columns: int, style: str) -> Markup:
    """Return a remark on the row above."""
    return tag("tr", tag("td", text, colspan=columns, class_=style), class_="note")


def table(titles: Sequence[str], numeric: Collection[int], rows: Iterable[Markup]) -> Markup:
    head = tag("thead", row(titles, numeric, cell="th"))
    return tag("div", tag("table", head, tag("tbody", *rows)), class_="scroll")


def page(title: str, *body: Markup, style: str = "") -> str:
    """Return the whole document. `style` adds rules of its own."""
    head = tag(
        "head",
        Markup('<meta charset="utf-8">'),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        tag("title", title),
        tag("style", Markup(_STYLE + style)),
    )
    return (
        f"<!doctype html>\n{tag('html', head, tag('body', tag('h1', title), *body), lang='en')}\n"
    )
