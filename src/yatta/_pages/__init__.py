"""What the status page and the dashboard of jobs share.

base.css, dom.js and format.js are in both. trend.py says whether a backlog is growing.
"""

from __future__ import annotations

from base64 import b64encode
from hashlib import sha256
from pathlib import Path

_HERE = Path(__file__).parent


class WebPage:
    """One document, with its style and scripts inside it, and headers that allow nothing else."""

    def __init__(self, folder: Path, *scripts: str) -> None:
        """`folder` has page.html, page.css and those scripts, which become one module."""
        style = _joined(_HERE / "base.css", folder / "page.css")
        script = _joined(_HERE / "format.js", _HERE / "dom.js", *(folder / s for s in scripts))
        html = _joined(folder / "page.html")
        self.html = html.replace("/*style*/", style).replace("/*script*/", script)
        self.headers = {
            "cache-control": "no-store",
            "referrer-policy": "no-referrer",
            "x-content-type-options": "nosniff",
            "x-frame-options": "DENY",
            "content-security-policy": (
                f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
                "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
                "frame-ancestors 'none'; require-trusted-types-for 'script'"
            ),
        }


def _joined(*files: Path) -> str:
    return "\n".join(file.read_text("utf-8") for file in files)


def _hash(source: str) -> str:
    """The Content-Security-Policy source that allows exactly this inline script or style."""
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
