"""Rewrites the GPU tables of README.md and docs/performance.md from the results of .ci/gpu."""

import argparse
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from perf.gpu_tables import create_step_blocks, create_training_blocks

PAGES = [Path(__file__).parents[1] / name for name in ("README.md", "docs/performance.md")]
_BLOCK_FACTORIES: dict[str, Callable[[Any], dict[str, str]]] = {
    "perf.json": create_step_blocks,
    "training.json": create_training_blocks,
}
_BLOCK = re.compile(r"(?P<begin><!-- begin (?P<name>[\w-]+) -->\n).*?(?P<end><!-- end (?P=name) -->)", re.DOTALL)


def load_results(path: Path, commit: str | None) -> Any:
    results = json.loads(path.read_text())
    environment = results["environment"]
    if environment["device_type"] != "cuda":
        raise ValueError(f"{path} has device_type {environment['device_type']!r}; expected 'cuda'")
    if not results["rows"]:
        raise ValueError(f"{path} has no rows")
    environment["commit"] = environment["commit"] or commit
    if not environment["commit"]:
        raise ValueError(f"{path} records no commit; pass --commit")
    return results


def publish_results(results_directory: Path, pages: list[Path], commit: str | None = None) -> list[str]:
    """Returns the names of the rewritten blocks. A block whose result file is absent stays as it is."""
    blocks: dict[str, str] = {}
    for file_name, create_blocks in _BLOCK_FACTORIES.items():
        if (results_directory / file_name).exists():
            blocks |= create_blocks(load_results(results_directory / file_name, commit))
    if not blocks:
        raise ValueError(f"results_directory {results_directory} has none of {', '.join(_BLOCK_FACTORIES)}")
    texts = {page: page.read_text() for page in pages}
    if missing := blocks.keys() - {match["name"] for text in texts.values() for match in _BLOCK.finditer(text)}:
        raise ValueError(f"no page has the begin and end markers of {', '.join(sorted(missing))}")

    def replace_block(match: re.Match[str]) -> str:
        return f"{match['begin']}\n{blocks[match['name']]}\n\n{match['end']}" if match["name"] in blocks else match[0]

    for page, text in texts.items():
        page.write_text(_BLOCK.sub(replace_block, text))
    return list(blocks)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.publish", description=__doc__)
    parser.add_argument("results_directory", type=Path, help="has perf.json, training.json or both")
    parser.add_argument("--commit", help="for results that record no commit")
    args = parser.parse_args()
    try:
        print(f"Rewrote {', '.join(publish_results(args.results_directory, PAGES, args.commit))}.")
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
