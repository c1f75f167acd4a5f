"""What a check found."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ...builder.errors import Error

Verdict: TypeAlias = Literal["right", "wrong", "cannot tell"]


@dataclass(frozen=True)
class Row:
    """One order at one size. Order 0 is the value itself. Errors are relative."""

    order: int
    sizes: str
    # Of forward mode against finite differences, in float64.
    error: float | None = None
    # Of reverse mode against forward mode, in float64.
    reverse_error: float | None = None
    # Of the model in its own dtypes against float64.
    rounding_error: float | None = None
    # How many elements finite differences settled, and how many they could not.
    compared: int = 0
    skipped: int = 0
    # Whether the feeds lie on a kink, so that a point beside them was checked as well.
    on_kink: bool = False
    problem: str | None = None
    # Whether the problem lies with the feeds or the method, and refutes nothing.
    undecided: bool = False
    # What a user must know although the row passed.
    caveats: tuple[str, ...] = ()
    # The rounding error of the worst tensor, if it is large enough to matter.
    worst_rounding: float | None = None

    @property
    def verdict(self) -> Verdict:
        return "right" if self.problem is None else "cannot tell" if self.undecided else "wrong"

    @property
    def _status(self) -> str:
        if self.problem:
            return "CANNOT TELL" if self.undecided else "FAILED"
        if self.on_kink:
            return "ok, beside a kink"
        return "ok, but see above" if self.caveats or self.worst_rounding else "ok"


@dataclass(frozen=True)
class Report:
    """The result of `og.check`. Print it for a table with a row for each order and size."""

    provider: str
    rows: tuple[Row, ...]
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether every order was shown to be right."""
        return all(row.problem is None for row in self.rows)

    @property
    def verdict(self) -> Verdict:
        """Whether the derivatives are "right" or "wrong", or the check "cannot tell"."""
        return self._decisive.verdict if self._decisive else "right"

    @property
    def caveats(self) -> tuple[str, ...]:
        """Why a pass is not the whole truth, such as a large rounding error. Often empty."""
        caveats = [caveat for row in self.rows for caveat in row.caveats]
        rounded = (row for row in self.rows if row.worst_rounding)
        # The derivatives are what a check is about, so they come before the value.
        if row := max(rounded, key=lambda row: (row.order > 0, row.worst_rounding), default=None):
            caveats.append(
                f"rounding puts {f'the derivative of order {row.order}' if row.order else 'y'} "
                f"{row.worst_rounding:.0%} off in the model's own dtypes. The rules are right; to "
                "get accurate numbers, use a wider dtype, as with og.load(dtype='float64')."
            )
        return tuple(dict.fromkeys(caveats))

    @property
    def _decisive(self) -> Row | None:
        failed = [row for row in self.rows if row.problem]
        return min(failed, key=lambda row: row.undecided, default=None)

    @property
    def _title(self) -> str:
        if row := self._decisive:
            outcome = "cannot tell" if row.undecided else "failed"
            return f"the check {outcome} at order {row.order}: {row.problem}"
        passed = f"The check passed on the provider {self.provider}"
        if self.caveats:
            return f"{passed}, but {' Also, '.join(self.caveats)}"
        return f"{passed}: the derivatives are right. Relative errors:"

    @property
    def errors(self) -> dict[int, float]:
        """For each order from 1, the largest relative error against finite differences."""
        errors: dict[int, float] = {}
        for row in self.rows:
            if row.error is not None:
                errors[row.order] = max(errors.get(row.order, 0), row.error, row.reverse_error or 0)
        return errors

    def __str__(self) -> str:
        table: list[tuple[str, ...]] = [
            ("", "sizes", "forward", "reverse", "rounding", "elements", "")
        ]
        for row in self.rows:
            errors = (row.error, row.reverse_error, row.rounding_error)
            count = (
                f"{row.compared} of {row.compared + row.skipped}" if row.skipped else row.compared
            )
            table.append(
                (
                    f"order {row.order}" if row.order else "value",
                    row.sizes,
                    *("-" if error is None else f"{error:.0e}" for error in errors),
                    str(count) if row.order else "-",
                    row._status,
                )
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        return "\n".join([self._title, *lines, *self.notes])

    __repr__ = __str__


class CheckError(Error):
    """A derivative is wrong, or could not be shown to be right. `report.verdict` says which."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> Any:
        return CheckError, (self.report,)
