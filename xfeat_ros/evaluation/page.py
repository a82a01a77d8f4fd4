"""Builds self-contained HTML pages without scripts. All text is escaped here."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path


def render_page(title: str, body: str) -> str:
    """Return an HTML document with the stylesheet inlined. `body` is HTML, and is not escaped."""
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title><style>{Path(__file__).with_name("report.css").read_text()}</style>
<h1>{escape(title)}</h1>{body}
</html>
"""


def render_table(rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as an HTML table, with the first cell of each row as its header."""
    cells = (
        f"<tr><th>{escape(str(name))}</th>{_render_elements('td', map(str, values))}</tr>" for name, *values in rows
    )
    return f"<table>{''.join(cells)}</table>"


def render_paragraphs(texts: Iterable[str], css_class: str = "") -> str:
    return _render_elements("p", texts, css_class and f' class="{css_class}"')


def _render_elements(tag: str, texts: Iterable[str], attributes: str = "") -> str:
    return "".join(f"<{tag}{attributes}>{escape(text)}</{tag}>" for text in texts)
