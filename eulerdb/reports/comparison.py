"""Two images side by side, for the web page and for `eulerdb compare --html`."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import NamedTuple

from eulerdb.reports import html
from eulerdb.search.results import Region


class Pane(NamedTuple):
    """One side. `rendition` is the result of `eulerdb.create_rendition`."""

    name: str
    byte_count: int | None
    rendition: tuple[bytes, str, int, int, float]
    regions: Sequence[Region]
    label: str
    reason: str = ""
    is_kept: bool = False


class ImagePair(NamedTuple):
    """`transform` is that of `Comparison`. `relation` and `score` are None if they are unknown."""

    panes: Sequence[Pane]
    relation: str | None
    score: float | None
    reason: str
    removable_bytes: int
    transform: list[list[float]] | None


@cache
def read_viewer_script() -> str:
    return (resources.files(__package__) / "viewer.js").read_text("utf-8")


def render_comparison_report(pair: ImagePair) -> str:
    script = read_viewer_script()
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return html.render_template(
        "report", title="Comparison", pair=pair, script=script, script_hash=script_hash
    )
