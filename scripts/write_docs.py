"""Rewrites the generated parts of the docs: the config's reference, and the reports' tables.

A generated part lies between `<!-- KIND FILES -->` and `<!-- end -->`. The files are relative to
the page.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path

from turnax.scripts.reports import config_keys, tables

ROOT = Path(__file__).resolve().parents[1]
_PART = re.compile(r"(<!-- (?P<kind>\w+)(?P<files>[^>]*) -->\n).*?(<!-- end -->)", re.DOTALL)
_WRITERS: dict[str, Callable[..., str]] = {
    "config": config_keys.reference,
    "presets": tables.presets,
    "baselines": tables.baselines,
    "h100": tables.h100,
    "memory": tables.memory,
    "verdicts": tables.verdicts,
    "comparison": tables.comparison,
}


def pages() -> list[Path]:
    return [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("scripts/**/*.md")]


def rewritten(page: Path) -> str:
    def write_part(part: re.Match[str]) -> str:
        files = [page.parent / name for name in part["files"].split()]
        results = {file.stem: json.loads(file.read_bytes()) for file in files}
        return f"{part[1]}\n{_WRITERS[part['kind']](**results)}\n{part[4]}"

    return _PART.sub(write_part, page.read_text("utf-8"))


if __name__ == "__main__":
    for page in pages():
        page.write_text(rewritten(page), "utf-8")
