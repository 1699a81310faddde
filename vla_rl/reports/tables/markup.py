"""A table as Markdown, CSV or LaTeX. Names are escaped, so that they are never read as markup."""

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

from vla_rl.reports.methods.cells import Formatted
from vla_rl.utils.text import one_line

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # within a word, _ is plain
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", "±": r"$\pm$"},
}


class Table(NamedTuple):
    grid: list[list[str]]  # for people; the first row is the header
    records: list[list[str | float | None]]  # for programs, with one number per field
    notes: list[str]
    is_whole: bool  # no run is missing from it


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return text if isinstance(text, Formatted) else _MARKDOWN.sub(r"\\\g<0>", one_line(text))

    header, *rows = (f"| {' | '.join(map(escaped, row))} |" for row in table.grid)
    notes = ["", *(f"- {escaped(note)}" for note in table.notes)] if table.notes else []
    return "\n".join([header, "|---" * len(table.grid[0]) + "|", *rows, *notes])


def as_latex(table: Table) -> str:
    def line(row: Sequence[str]) -> str:
        text = " & ".join(one_line(cell).translate(str.maketrans(_LATEX)) for cell in row)
        text = re.sub(r"-(?=-)", "-{}", text)  # or they would join into a dash
        return re.sub(r"^(?=\s*[\[*])", "{}", text) + r" \\"  # or the command before would take it as its option

    header, *rows = map(line, table.grid)
    begin = rf"\begin{{tabular}}{{l{'c' * (len(table.grid[0]) - 1)}}}"
    notes = [f"% {one_line(note)}" for note in (r"Needs \usepackage{booktabs}.", *table.notes)]
    return "\n".join([*notes, begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def as_csv(table: Table) -> str:
    """Without the notes. Text is always quoted, so that a semicolon in it starts no cell in any locale."""

    def inert(value: str | float | None) -> str | float | None:
        if isinstance(value, str):
            return re.sub(r"^(?=\s*[-=+@\uff0d\uff1d\uff0b\uff20])", "'", one_line(value))  # or it would be a formula
        return round(value, 6) if value else value

    stream = io.StringIO()
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(inert, row) for row in table.records)
    return stream.getvalue().rstrip("\n")


FORMATS = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex}
