"""The report as one self-contained HTML page. `page_data` collects the data, and the scripts in `page/` draw it."""

import base64
import hashlib
import json
import re
from pathlib import Path

from scopefuse.report.findings import Run
from scopefuse.report.page_data import collect_page_data

_PAGE = Path(__file__).parent / "page"
_SCRIPTS = ("dagre.min.js", "elements.js", "data.js", "tree.js", "findings.js", "graph.js", "panes.js", "report.js")


def render_page(run: Run, title: str) -> str:
    sources = "\n".join(map(_read_asset, _SCRIPTS))
    script, style = f"/*\n{_read_asset('dagre.LICENSE')}*/\n{sources}", _read_asset("report.css")
    policy = f"default-src 'none'; script-src {_compute_csp_hash(script)}; style-src {_compute_csp_hash(style)}"
    data = json.dumps({"title": title, **collect_page_data(run)}, separators=(",", ":"))
    # Without "<", no name can close the element that contains the data.
    slots = {"style": style, "script": script, "policy": policy, "data": data.replace("<", "\\u003c")}
    return re.sub(r"\{\{(\w+)}}", lambda slot: slots[slot[1]], _read_asset("report.html"))


def _read_asset(name: str) -> str:
    return (_PAGE / name).read_text("utf-8")


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
