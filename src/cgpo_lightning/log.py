"""The package's one logger. It prints by default, above any progress bar."""

import logging

from tqdm.auto import tqdm


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record))


log = logging.getLogger("cgpo_lightning")
log.addHandler(_AboveBars())
log.setLevel(logging.INFO)
log.propagate = False


def progress(name: str, total: int, *, initial: int = 0, shown: bool = True) -> tqdm:
    return tqdm(desc=name, total=total, initial=initial, disable=not shown, mininterval=1)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"
