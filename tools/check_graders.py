"""Check the graders against public data whose verdicts are known. Exits with 1 if a check falls short."""

import argparse
import asyncio
import io
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.evaluation.grade import grade
from cgpo_lightning.storage.tables import read_rows, write_jsonl

Rows = list[dict[str, Any]]


def check(title: str, rows: Rows, expected: list[bool], *, allowed_misses: int = 0) -> bool:
    """Run the `grade` verb on the rows, and print how many of its verdicts are the expected ones."""
    with TemporaryDirectory() as folder:
        responses, results = Path(folder, "responses.jsonl"), Path(folder, "results.jsonl")
        write_jsonl(responses, rows)
        start = time.perf_counter()
        with redirect_stdout(io.StringIO()):
            grade(str(responses), str(results))
        seconds = time.perf_counter() - start
        verdicts = [row["correct"] for row in read_rows(results)]
    misses = [number for number, pair in enumerate(zip(verdicts, expected, strict=True), 1) if pair[0] != pair[1]]
    print(f"{title}: {len(rows) - len(misses):,} of {len(rows):,} in {seconds:.1f} s", flush=True)
    if misses:
        print(f"  other rows: {', '.join(map(str, misses[:20]))}")
    return len(misses) <= allowed_misses


def check_gsm8k(rows: Rows) -> bool:
    return check("GSM8K verdicts that agree with the labels", rows, [row["is_correct"] for row in rows])


def check_math500(rows: Rows) -> bool:
    solved = [{**row, "response": row["solution"]} for row in rows]
    return check("MATH-500 reference solutions accepted", solved, [True] * len(rows))


def check_leetcode(rows: Rows) -> bool:
    own = [{**row, "response": row["completion"]} for row in rows]
    # The method is renamed, or every program would fail at the look-up without running.
    swapped = [
        {**row, "response": other["completion"].replace(method(other), method(row))}
        for row, other in zip(rows, rows[len(rows) // 2 :] + rows[: len(rows) // 2], strict=True)
    ]
    accepted = check("LeetCodeDataset reference solutions accepted", own, [True] * len(rows), allowed_misses=1)
    return check("Solutions of another problem rejected", swapped, [False] * len(rows)) and accepted


async def mock_judge(response: str, row: dict[str, Any]) -> bool:
    with open(row["calls"], "a") as file:
        file.write(".")
    await asyncio.sleep(0.5)
    return response.endswith("0")


def check_judge(count: int) -> bool:
    """Grade twice with a judge that takes 0.5 s a call. The second run must make no call."""
    made = []
    with TemporaryDirectory() as folder:
        responses, calls = Path(folder, "responses.jsonl"), Path(folder, "calls")
        write_jsonl(responses, ({"response": str(n), "calls": str(calls)} for n in range(count)))
        for title in ("Mock judge", "The same again"):
            calls.write_text("")
            start = time.perf_counter()
            with redirect_stdout(io.StringIO()):
                grade(str(responses), f"{folder}/results.jsonl", checker=mock_judge, cache_dir=f"{folder}/cache")
            made.append(len(calls.read_text()))
            print(f"{title}: {made[-1]:,} calls in {time.perf_counter() - start:.1f} s", flush=True)
    return made == [count, 0]


def method(row: dict[str, Any]) -> str:
    return row["entry_point"].rpartition(".")[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", help="GSM8K model outputs, with `answer`, `response` and the label `is_correct`")
    parser.add_argument("--math500", help="MATH-500, with `solution` and `answer`")
    parser.add_argument("--leetcode", help="a split of LeetCodeDataset")
    parser.add_argument("--judge", type=int, help="the number of calls to time on a mock judge")
    paths = {name: path for name, path in vars(parser.parse_args()).items() if path}
    if not paths:
        parser.error("give at least one data file, or --judge")
    checks: dict[str, Callable[[Rows], bool]] = {
        "gsm8k": check_gsm8k,
        "math500": check_math500,
        "leetcode": check_leetcode,
    }
    try:
        passed = [check_judge(paths.pop("judge"))] if "judge" in paths else []
        passed += [checks[name](list(read_rows(path))) for name, path in paths.items()]
    except CGPOError as error:
        sys.exit(str(error))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
