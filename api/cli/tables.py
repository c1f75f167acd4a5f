"""A feed as CSV or TSV: numbers, under one row of column names at most.

A file that can be read in two ways is refused, since a wrong guess would go unnoticed. In
`1.234;5.678` the points may group thousands, and a first row of `0,1,2` above decimals may be the
header that pandas gives to unnamed columns.
"""

import csv
import io
import re
from typing import NamedTuple

import numpy as np

from ..builder.dtypes import Array
from ..builder.files.text import decoded
from ..runtime.errors import FeedError

# Where commas do not separate the cells, a point may as well group thousands.
_GROUPED = re.compile(r"\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*")


class Table(NamedTuple):
    """Rows and columns, which may also stand for a vector or a scalar."""

    cells: Array


def _number(cell: str) -> int | float | None:
    """Whole numbers stay exact, as an int64 may not fit a float."""
    try:
        return int(cell) if cell.strip().lstrip("+-").isdigit() else float(cell)
    except ValueError:
        return None


def _is_column_name(cell: str) -> bool:
    # A first row of missing values must not pass for a header, and so be lost.
    missing = cell.strip().upper() in ("NA", "N/A", "NULL", "NONE")
    return cell.lstrip("_")[:1].isalpha() and _number(cell) is None and not missing


def _lines(text: str, separator: str) -> list[tuple[int, list[str]]]:
    """The number and the cells of each line that is neither blank nor a comment."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    lines = [
        (reader.line_num, cells)
        for cells in reader
        if "".join(cells).strip() and not cells[0].startswith("# ")
    ]
    # Some programs end every cell with the separator.
    if not any(cells[-1] for _, cells in lines):
        lines = [(number, cells[:-1]) for number, cells in lines]
    return lines


def _separator(text: str) -> str:
    last_line = next((line for line in text.splitlines()[::-1] if line.strip()[:1] not in "#"), "")
    # A comma beside a tab is a decimal comma, unless the tab only pads the cell.
    if re.search(r"\d\t+[\d+.-]", last_line):
        return "\t"
    return next((each for each in ";,\t" if each in last_line), ",")


def _may_be_numbered_header(rows: list[list[int | float | None]]) -> bool:
    """pandas names unnamed columns 0, 1, 2, and writes every float of a column with its point."""
    first, *rest = rows
    counts = first == list(range(len(first))) and all(type(cell) is int for cell in first)
    return counts and any(set(map(type, column)) == {float} for column in zip(*rest, strict=True))


def read_csv(data: bytes, what: str, separator: str | None = None) -> Table:
    # Only a header holds more than ASCII, so its encoding does not matter.
    text = decoded(data, "replace")
    separator = separator or _separator(text)
    lines = _lines(text, separator)
    header = lines.pop(0)[1] if lines and all(map(_is_column_name, lines[0][1])) else None
    rows: list[list[int | float | None]] = []
    for number, cells in lines:
        row = list(map(_number, cells))
        if None in row:
            raise FeedError(
                f"line {number} of {what} has {cells[row.index(None)]!r:.60} in column "
                f"{row.index(None) + 1}, which is not a number. Save numbers only, with decimal "
                "points, under one row of column names at most."
            )
        if header and len(row) != len(header):
            raise FeedError(
                f"line {number} of {what} has {len(row)} numbers, and its header {len(header)} "
                "names. If the numbers have decimal commas or group thousands, save them plainly, "
                "as in 1234.5. Otherwise give each column one name."
            )
        if rows and len(row) != len(rows[0]):
            raise FeedError(
                f"line {number} of {what} has {len(row)} numbers, and the rows before it "
                f"{len(rows[0])}. Give every row the same length."
            )
        rows.append(row)
    if not rows:
        raise FeedError(f"{what} has no row of numbers. Save one, with commas between them.")
    if _may_be_numbered_header(rows):
        raise FeedError(
            f"line {lines[0][0]} of {what} is {separator.join(lines[0][1])!r:.60}, above decimals, "
            "so it may be data or the header that pandas gives to unnamed columns. If it is a "
            "header, delete it or save with header=False. If it is data, write its 0 as 0.0."
        )
    pointed = [(number, cell) for number, cells in lines for cell in cells if "." in cell]
    if separator != "," and pointed and all(_GROUPED.fullmatch(cell) for _, cell in pointed):
        raise FeedError(
            f"line {pointed[0][0]} of {what} has {pointed[0][1]!r}, whose point may be a decimal "
            "point or group thousands. Save it with commas between the numbers."
        )
    return Table(np.array(rows))
