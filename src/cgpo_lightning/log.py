"""The package's one logger. It prints by default, above any progress bar."""

import logging
import sys
from collections.abc import Sequence

from tqdm.auto import tqdm


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record))
        sys.stdout.flush()  # a log that is redirected to a file is read while the job runs


log = logging.getLogger("cgpo_lightning")
log.addHandler(_AboveBars())
log.setLevel(logging.INFO)
log.propagate = False


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def aligned(table: Sequence[Sequence[str]]) -> str:
    """A table as plain text, with the first column set to the left and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = (
        [name.ljust(first), *(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))]
        for name, *cells in table
    )
    return "\n".join("  ".join(cells).rstrip() for cells in lines)
