"""Calling a user's checker: under its limits, and once for each response and row."""

import asyncio
import copy
import json
import os
import signal
import threading
import uuid
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.grading.reading import file_state, files_read
from cgpo_lightning.log import log
from cgpo_lightning.problems.checker import CheckedRow, Checker, checker_name, is_async, options_of
from cgpo_lightning.storage.cache import cache_root, digest, entry

Verdict = float | dict[str, float] | None
"""A score, or named scores of which `score` counts, or None for no verdict."""
_READ = defaultdict[Hashable, dict[str, str]](dict)
"""The files that each checker has read in this process. It may have kept their content for later calls."""
FIRST_PAUSE = 1.0  # seconds before the first retry; each later pause is twice as long


class _OutOfTime(BaseException):
    """Not an Exception, so that a checker's `except Exception` cannot turn it into a wrong answer."""


class Checking:
    """One checker's verdicts. Each is appended to a file in the cache as it arrives, and each writer has its own."""

    def __init__(self, checker: Checker, identity: str | None, cache_dir: str | Path | None) -> None:
        self.checker, self.identity = checker, identity
        self.options = options_of(checker)
        self._slots = asyncio.Semaphore(self.options.concurrency)
        self._noted: set[tuple[str, str]] = set()
        self._calls: dict[str, Future[Verdict]] = {}
        self._known: dict[str, Verdict] = {}
        self._file = identity and entry(cache_root(cache_dir), "verdicts", identity) / uuid.uuid4().hex
        self.files: dict[str, str] = {}
        """The hash of each file that the checker has read and `checker_options` does not name."""
        for path in self._file.parent.glob("*") if self._file else ():
            stored: dict[str, Any] = {}
            with suppress(ValueError), path.open() as file:  # a killed writer leaves half a line
                stored.update(map(json.loads, file))
            files = {key: state for key, state in stored.items() if isinstance(state, str)}
            if all(file_state(name) == state for name, state in files.items()):
                self._known |= {key: verdict for key, verdict in stored.items() if key not in files}
                self.files |= files
        _announce(checker_name(checker), identity, bool(self.options.mends))

    def submit(self, response: str, gold: CheckedRow) -> Future[Verdict]:
        """A plain function runs at once, in the caller's thread, since it may be bound to that."""
        key, done = digest(response, gold.row), Future[Verdict]()
        if key in self._known:
            done.set_result(self._known[key])
        elif is_async(self.checker):
            if not (call := self._calls.get(key)):
                call = self._calls[key] = asyncio.run_coroutine_threadsafe(self._ask(key, response, gold), _loop())
                call.add_done_callback(lambda _: self._calls.pop(key))
            return call
        else:
            value = None
            with self._reporting(response, gold), suppress(_OutOfTime), _time_limit(self.options.seconds):
                value = self.checker(response, copy.deepcopy(gold.row))
            done.set_result(self._keep(key, value, gold))
        return done

    def close(self) -> None:
        for call in list(self._calls.values()):
            call.cancel()

    async def _ask(self, key: str, response: str, gold: CheckedRow) -> Verdict:
        for attempt in range(self.options.retries + 1):
            await asyncio.sleep(FIRST_PAUSE * 2 ** (attempt - 1) if attempt else 0)
            value, forgiven = None, Exception if attempt < self.options.retries else TimeoutError
            with self._reporting(response, gold), suppress(forgiven):
                async with self._slots, asyncio.timeout(self.options.seconds):
                    value = await self.checker(response, copy.deepcopy(gold.row))
            if (verdict := self._keep(key, value, gold)) is not None:
                return verdict
        return None

    @contextmanager
    def _reporting(self, response: str, gold: CheckedRow) -> Iterator[None]:
        """Names the row in an error, and notes the files that the call reads."""
        try:
            with files_read(self.options.files) as names:
                yield
        except (Exception, SystemExit) as error:
            keep = f" To keep its verdicts so far, give the mended one @checker_options(mends={self.identity!r})."
            raise CGPOError(
                f"{gold.where}: the checker {checker_name(self.checker)} raised {type(error).__name__} "
                f"({first_line(error)}) on the response {response[:80]!r}. Have it return False for a response that "
                f"it cannot read, and None when it cannot judge.{keep if self.identity else ''}"
            ) from error
        read = _READ[self.checker if isinstance(self.checker, Hashable) else id(self.checker)]
        read |= {name: file_state(name) for name in names}
        for name, state in list(read.items() - self._noted):
            self._noted.add((name, state))
            self.files[name] = state
            self._store(name, state)

    def _store(self, key: str, value: Verdict | str) -> None:
        if self._file:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a") as file:
                print(json.dumps([key, value]), file=file)

    def _keep(self, key: str, value: Any, gold: CheckedRow) -> Verdict:
        verdict = _read(value, f"{gold.where}: the checker {checker_name(self.checker)} returned {value!r:.80}.")
        if verdict is not None and self._file:
            self._known[key] = verdict
            self._store(key, verdict)
        return verdict


def _read(value: Any, returned: str) -> Verdict:
    """Beside `score`, a dict may hold anything, as verl's do. Only its numbers are kept."""
    if isinstance(value, Mapping) and value:
        parts = [_read(part, returned) for part in ([value["score"]] if "score" in value else value.values())]
        if len(scores := [part for part in parts if isinstance(part, float)]) < len(parts):
            require(None in parts, f"{returned} Its scores must be numbers, and not further dicts.")
            return None
        named = {str(name): float(part) for name, part in value.items() if hasattr(part, "__float__")}
        return named | {"score": sum(scores) / len(scores)}
    require(
        value is None or (hasattr(value, "__float__") and not hasattr(value, "__len__") and 0 <= value <= 1),
        f"{returned} It must return True, False, a score from 0 to 1, a dict of such scores, or None.",
    )
    return None if value is None else float(value)


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """By an alarm. A watching thread would never run while a regular expression backtracks."""
    if threading.current_thread() is not threading.main_thread():
        _warn_of_no_limit()
        yield
        return

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


@cache
def _warn_of_no_limit() -> None:
    log.warning("Outside the main thread, a checker that is not async has no time limit.")


@cache
def _announce(name: str, identity: str | None, mended: bool) -> None:
    if identity:
        log.info(
            "The checker %s %s the identity %s.", name, "takes over the verdicts of" if mended else "has", identity
        )


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, since a checker's HTTP client stays bound to the first loop that it meets."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(1024))  # so that `asyncio.to_thread` sets no lower limit
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_loop.cache_clear)
