"""The cache folder, and the keys that name what is in it."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from cgpo_lightning.storage.atomic import require_writable, write_text
from cgpo_lightning.storage.fingerprint import fingerprint

FORMAT_VERSION = 3
"""Of pair files and checkpoints."""
_CACHE_VERSION = 1
_STAGES = (
    "samples candidates forks branches grades rollouts search solutions confidences reference responses hashes probes "
    "verdicts"
)
_ENTRY = re.compile(rf"({_STAGES.replace(' ', '|')})-[0-9a-f]{{32}}")
_IN_AN_ENTRY = re.compile(r"\.?(\d{9}\.parquet|[0-9a-f]{32})(\.lock|\.[0-9a-f]{8}\.partial)?")


def cache_root(folder: str | Path | None, *, writing: bool = True) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "cgpo_lightning"
    root = Path(folder or default).expanduser().absolute()
    if writing:
        require_writable(root, "Name another cache as cache_dir, or with XDG_CACHE_HOME.")
    return root


def digest(*parts: Any) -> str:
    """A 128-bit hash. It raises Unidentifiable for a value whose content cannot be read."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_as_text).encode()).hexdigest()[:32]


def _as_text(value: Any) -> str:
    return repr(value) if isinstance(value, bytes | Path) else fingerprint(value)


def derive_seed(*parts: Any) -> int:
    return int(digest(*parts)[:15], 16)


def entry(root: Path, stage: str, *depends_on: Any) -> Path:
    """The folder of a stage's results. Its name is the key, so a later stage can depend on the name."""
    return root / f"{stage}-{digest(_CACHE_VERSION, *depends_on)}"


def entries(root: Path) -> list[Path]:
    """What this program put in the cache folder, and nothing else that lies there."""
    named = (
        path for path in root.glob("*-*") if path.is_dir() and not path.is_symlink() and _ENTRY.fullmatch(path.name)
    )
    return sorted(path for path in named if all(f.is_file() and _IN_AN_ENTRY.fullmatch(f.name) for f in path.iterdir()))


def file_hash(path: Path, root: Path) -> str:
    """A file's content hash, remembered under its path, size and times of change."""
    stat = path.stat()
    memo = entry(root, "hashes") / digest(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if not memo.exists():
        with path.open("rb") as file:
            write_text(memo, hashlib.file_digest(file, "sha256").hexdigest())
    return memo.read_text()
