"""The error that users can act on."""

from importlib.util import find_spec
from typing import Any

AUTO: Any = None
"""The default of an option that is given its value when the settings are resolved."""


class CGPOError(ValueError):
    """Bad input or an unusable set-up. The message names the file, row or option, and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise CGPOError(message)


def require_package(package: str, *, extra: str, purpose: str) -> None:
    require(
        find_spec(package),
        f"{purpose} needs {package}: run `pip install {package}`, or install this project's [{extra}] extra.",
    )


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
