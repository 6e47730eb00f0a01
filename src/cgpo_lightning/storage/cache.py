"""The cache folder, and the keys that name what is in it."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from cgpo_lightning.storage.atomic import write_text

FORMAT_VERSION = 2
"""Of pair files and checkpoints."""
_CACHE_VERSION = 1
_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{32}")


def cache_root(folder: str | Path | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "cgpo_lightning"
    return Path(folder or default).expanduser().absolute()


def digest(*parts: Any) -> str:
    """A 128-bit hash of plain values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def derive_seed(*parts: Any) -> int:
    return int(digest(*parts)[:15], 16)


def entry(root: Path, stage: str, *depends_on: Any) -> Path:
    """The folder of a stage's results. Its name is the key, so a later stage can depend on the name."""
    return root / f"{stage}-{digest(_CACHE_VERSION, *depends_on)}"


def entries(root: Path) -> list[Path]:
    """What this program put in the cache folder, and nothing else that lies there."""
    return sorted(path for path in root.glob("*-*") if path.is_dir() and _ENTRY.fullmatch(path.name))


def file_hash(path: Path, root: Path) -> str:
    """A file's content hash, remembered under its path, size and times of change."""
    stat = path.stat()
    memo = entry(root, "hashes") / digest(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if not memo.exists():
        with path.open("rb") as file:
            write_text(memo, hashlib.file_digest(file, "sha256").hexdigest())
    return memo.read_text()
