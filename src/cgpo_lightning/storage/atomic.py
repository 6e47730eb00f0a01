"""Writes that leave the old content or the new, and never a part."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cgpo_lightning.errors import require

PARTIAL = ".partial"


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def publish(draft: Path, path: Path) -> None:
    """Flush a finished file or folder to the disk, and give it its final name."""
    for file in draft.rglob("*") if draft.is_dir() else [draft]:
        if file.is_file():
            with file.open("rb") as handle:
                os.fsync(handle.fileno())
    replaced = draft.with_name(f"old{draft.name}")
    if draft.is_dir() and path.exists():
        path.rename(replaced)  # a folder cannot be renamed over one that has content
    draft.replace(path)
    remove(replaced)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path to fill with a file or a folder. It becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        yield draft
        publish(draft, path)
    finally:
        remove(draft)


def check_output(path: Path, inputs: Iterable[str | Path | None], suffixes: tuple[str, ...] = (".jsonl",)) -> None:
    """Refuse, before any work, an output that cannot be written or that would replace an input."""
    require(
        path.suffix in suffixes and not path.is_dir(),
        f"{path} must be a file whose name ends in {' or '.join(suffixes)}.",
    )
    require(
        path.resolve() not in {Path(source).expanduser().resolve() for source in inputs if source},
        f"{path} is an input file itself. Choose another name for the output, so that the original is kept.",
    )
    require_writable(path.parent, "Choose another folder.")


def require_writable(folder: Path, remedy: str) -> None:
    """Refuse a folder that cannot be written to or made. This makes nothing."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    require(nearest.is_dir(), f"{nearest} is a file, where a folder is needed. {remedy}")
    require(os.access(nearest, os.W_OK | os.X_OK), f"{nearest} cannot be written to. {remedy}")


def merge_into(draft: Path, folder: Path) -> None:
    """Move the files of `draft` into `folder`, and leave the other files there alone."""
    for file in sorted(path for path in draft.rglob("*") if path.is_file()):
        (target := folder / file.relative_to(draft)).parent.mkdir(parents=True, exist_ok=True)
        publish(file, target)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def lock_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")
