"""Formats Markdown tables."""

from collections.abc import Collection, Iterable


def format_table(rows: list[dict[str, str]], text_columns: Collection[str]) -> str:
    """Each row maps column names to cells. All but `text_columns` are right-aligned."""
    if not rows:
        return "No row has a result."

    def format_line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    alignments = "".join("|---" if name in text_columns else "|--:" for name in rows[0]) + "|"
    return "\n".join([format_line(rows[0]), alignments, *(format_line(row.values()) for row in rows)])
