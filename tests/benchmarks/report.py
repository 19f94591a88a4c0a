"""Figures as Markdown and SVG, and their places in docs/performance.md."""

import dataclasses
import html
import re

INK, OURS, OTHERS = "#767d86", "#1f8fd6", "#99a1ab"  # Middle tones, which show on white and on black.
WIDTH, LEFT, LONGEST, ROW = 720, 130, 450, 26


@dataclasses.dataclass
class Section:
    text: str
    files: dict[str, str] = dataclasses.field(default_factory=dict)


def table(heads, rows):
    rows = [heads, ["---"] + ["---:"] * (len(heads) - 1), *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def with_section(page, name, text):
    """The page, with `text` between the markers of the part called `name`."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    page, found = re.subn(f"{start}.*?{end}", lambda _: f"{start}\n\n{text}\n\n{end}", page, flags=re.DOTALL)
    if found != 1:
        raise ValueError(f"the page needs {start} and {end}, once each")
    return page


def chart(panels, missing):
    """Bars on one linear scale. `panels` maps a title to each contender's microseconds, or to `None`."""
    most = max(value for bars in panels.values() for value in bars.values() if value)
    shapes, y = [], 0

    def label(x, text, style=""):
        shapes.append(f'<text x="{x:.0f}" y="{y + 18}"{style}>{html.escape(text)}</text>')

    for title, bars in panels.items():
        label(LEFT, f"CPU per step at {title} (shorter is better)", ' font-weight="bold"')
        for who, value in bars.items():
            y += ROW
            length, is_ours = (value or 0) / most * LONGEST, who == "creche"
            style = f' font-weight="bold" fill="{OURS}"' if is_ours else ""
            label(LEFT - 10, who, f' text-anchor="end"{style}')
            fill = OURS if is_ours else OTHERS
            shapes.append(f'<rect x="{LEFT}" y="{y + 4}" width="{length:.1f}" height="18" fill="{fill}"/>')
            label(LEFT + length + 8 * bool(value), f"{value:,.0f} µs" if value else missing, style)
        y += 2 * ROW
    size = f'width="{WIDTH}" height="{y - ROW + 6}" viewBox="0 0 {WIDTH} {y - ROW + 6}"'
    look = f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="15" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {look}>'
    return "\n".join([opening, "<title>CPU per step</title>", *shapes, "</svg>\n"])
