"""One HTML file that loads nothing and runs nothing."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from holdlight_sidecar.reports.document import SYMBOLS, Document
from holdlight_sidecar.reports.formats import svg
from holdlight_sidecar.text import printable


def render(document: Document) -> str:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.from_string(_resource("page.html")).render(
        document=document,
        style=Markup(_resource("page.css")),
        symbols=SYMBOLS,
        kind=lambda block: type(block).__name__,
        draw=lambda plot: Markup(svg.draw(plot)),
        legend=svg.legend,
    )


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
