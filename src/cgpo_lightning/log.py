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
