"""Test sets by name."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

lazy import huggingface_hub
lazy from huggingface_hub.errors import HTTPError

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.problems.arithmetic import arithmetic_rows
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.task import Task
from cgpo_lightning.storage.tables import Row, read_rows

_MATH_SUBJECTS = (
    "algebra",
    "counting_and_probability",
    "geometry",
    "intermediate_algebra",
    "number_theory",
    "prealgebra",
    "precalculus",
)
_CNMO_PROMPTS = {  # the official ones, to the letter
    "en": "Here is a math question, please reasoning step by step, and put your answer in \\boxed{}.\n",
    "cn": "下面是一个数学问题，请逐步推理，并把最终答案放置于\\boxed{}中。\n",
}


def _hub(*sources: str) -> Iterator[Row]:
    for source in sources:
        yield from read_rows(source)


def _cnmo(*languages: str) -> Iterator[Row]:
    for language in languages:
        for row in read_rows(f"opencompass/LiveMathBench:v202412_CNMO_{language}:test"):
            yield Row(row | {"question": _CNMO_PROMPTS[language] + row["question"]}, row.where)


def _livecodebench(*parts: str) -> Iterator[Row]:
    """It is a script data set, which `datasets` refuses, so its files are read directly."""
    for part in parts:
        try:
            path = huggingface_hub.hf_hub_download(
                "livecodebench/code_generation_lite", f"test{part}.jsonl", repo_type="dataset"
            )
        except (OSError, HTTPError) as error:
            raise CGPOError(
                f"Cannot download LiveCodeBench ({first_line(error)}). Check the network and the disk, and run again."
            ) from None
        yield from read_rows(path)


BENCHMARKS: dict[str, Callable[[], Iterator[Row]]] = {
    "gsm8k": partial(_hub, "openai/gsm8k:main:test"),
    "math": partial(_hub, *(f"EleutherAI/hendrycks_math:{subject}:test" for subject in _MATH_SUBJECTS)),
    "math-500": partial(_hub, "HuggingFaceH4/MATH-500:test"),
    "cnmo24": partial(_cnmo, "en", "cn"),
    "cnmo24-en": partial(_cnmo, "en"),
    "cnmo24-cn": partial(_cnmo, "cn"),
    "leetcode": partial(_hub, "newfacade/LeetCodeDataset:test"),
    "livecodebench-v6": partial(_livecodebench, "", "2", "3", "4", "5", "6"),
    "livecodebench-v6-only": partial(_livecodebench, "6"),
}
_ALIASES = {"math500": "math-500", "leetcodedataset": "leetcode", "livecodebench": "livecodebench-v6"}


def read_benchmark(source: str, task: Task | None = None, *, quietly: bool = False) -> Iterator[Problem]:
    """Stream a named benchmark, `arithmetic` (its test split unless another is named), a file or a hub data set."""
    name, task = _ALIASES.get(source.lower(), source.lower()), task or Task()
    if rows := BENCHMARKS[name]() if name in BENCHMARKS else arithmetic_rows(source, default_split="test"):
        return replace(task, question_column=None, answer_column=None).read(rows, quietly=quietly)
    require(
        "." in source or "/" in source,
        f"{source} is not a benchmark. Name a file, a hub data set, arithmetic, or one of {', '.join(BENCHMARKS)}.",
    )
    return task.read(read_rows(source), quietly=quietly)
