"""The `evaluate` verb: a model's accuracy on a benchmark."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

lazy import pyarrow as pa
lazy import torch

from cgpo_lightning.errors import require
from cgpo_lightning.models.quantization import Quantization
from cgpo_lightning.problems.columns import before_a_response, set_aside
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.task import DEFAULT_NEW_TOKENS, Task
from cgpo_lightning.storage.atomic import check_output
from cgpo_lightning.storage.cache import cache_root, digest, entry
from cgpo_lightning.storage.tables import Row, write_jsonl
lazy from cgpo_lightning.evaluation.answering import Answering, Question
lazy from cgpo_lightning.evaluation.benchmarks import read_benchmark
lazy from cgpo_lightning.evaluation.grade import Response, check_tests, write_graded
lazy from cgpo_lightning.evaluation.results import summarize
lazy from cgpo_lightning.grading import require_judgeable
lazy from cgpo_lightning.log import log
lazy from cgpo_lightning.models.devices import default_device, describe
lazy from cgpo_lightning.models.source import RECIPE_FILE, ModelSource, Placement, fastest_dtype
lazy from cgpo_lightning.sampling.client import check_url
lazy from cgpo_lightning.sampling.remote import WeightlessResponder
lazy from cgpo_lightning.sampling.responder import Responder
lazy from cgpo_lightning.storage.shards import Stage, Workers, ids_digest


@dataclass(kw_only=True)
class Evaluation(Task):
    """Measure a model's accuracy on a benchmark. A stopped run goes on from its last shard."""

    model: str
    """A hub id or a folder."""
    benchmark: str
    """gsm8k, math, math-500, cnmo24, leetcode, livecodebench-v6, arithmetic, or your own file or hub data set."""
    output: str
    """The .jsonl file to write: the benchmark's rows, with each response and its verdict."""
    trust_remote_code: bool = False
    """Let the model run Python code that comes with it."""
    reasoning: bool = False
    """The protocol for reasoning models: 4 samples, temperature 0.6, top-p 0.95 and 32,768 new tokens."""
    samples: int | None = None
    """Responses for each problem; accuracy is their mean (pass@1). By default 1."""
    temperature: float | None = None
    """By default 0, which is greedy."""
    top_p: float | None = None
    """By default 1."""
    max_new_tokens: int | None = None
    """By default 1,024, as in `fit`."""
    grade: bool = True
    """Set to false to only generate, and run `grade` on another machine."""
    seed: int = 42
    """For sampling."""
    precision: Literal["bf16", "fp32"] | None = None
    """By default bf16 where the hardware has it, unless the model is an export in fp32."""
    quantization: Quantization | None = None
    """Load the model in 8 or 4 bits."""
    spread: bool = False
    """Divide a model that is too large for one GPU over all of them. By default each GPU takes a share of problems."""
    server: str | None = None
    """The URL of a vLLM, SGLang or llama.cpp server that holds the model. No weights are then needed here."""
    server_model: str | None = None
    """The model's name on that server, if it differs."""
    decode_slots: int | None = None
    """The most sequences decoded at once, or the most requests in flight to a server."""
    shard_size: int = 1024
    """Responses in a shard: the unit that GPUs divide, and the most that a stopped run loses."""
    cache_dir: str | None = None
    """Where responses and a checker's verdicts are cached. By default, cgpo_lightning in the user's cache folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.grade or not self.checker, "checker has no effect with grade=false. Give it to `grade` instead.")
        require(self.server or not self.server_model, "server_model has no effect without server. Set both.")
        if self.server is not None:
            check_url(self.server, "server")
            for name in ("precision", "quantization", "spread"):
                require(not getattr(self, name), f"{name} has no effect with server. Set it on the server instead.")
        defaults = (4, 0.6, 0.95, 32768) if self.reasoning else (1, 0.0, 1.0, DEFAULT_NEW_TOKENS)
        given = (self.samples, self.temperature, self.top_p, self.max_new_tokens)
        samples, temperature, top_p, length = (d if g is None else g for g, d in zip(given, defaults, strict=True))
        self._samples = int(samples)
        self._answering = Answering(max_new_tokens=int(length), temperature=temperature, top_p=top_p, seed=self.seed)
        for name in ("samples", "decode_slots", "shard_size"):
            require(getattr(self, name) is None or getattr(self, name) >= 1, f"{name} must be 1 or more.")
        require(samples == 1 or temperature, f"samples={samples} would all be the same; set a temperature above 0.")
        check_output(Path(self.output).expanduser(), [self.benchmark])

    def run(self, device: torch.device | None = None, rank: int = 0, world_size: int = 1) -> None:
        responder = self._responder(device or (torch.device("cpu") if self.server else default_device()))
        if not self.server:
            log.info("%s", describe(responder.placement.device, responder.placement.dtype, world_size))
        questions = self._questions(responder)
        cache = cache_root(self.cache_dir)
        names = digest([(question.problem_id, question.sample) for question in questions])
        key = responder.identity(cache), ids_digest(q.prompt_ids for q in questions), names, asdict(self._answering)
        size = min(self.shard_size, -(-len(questions) // world_size))  # so that a small set uses every device
        stage = Stage(entry(cache, "responses", key, size), len(questions), size)

        def tabulate(rows: list[dict[str, Any]]) -> pa.Table:
            responder.confirm()
            return pa.Table.from_pylist(rows)

        stage.stream(
            lambda spans: self._answering(responder, ((i, questions[i]) for span in spans for i in span)),
            tabulate,
            Workers(rank, world_size),
        )
        responder.release()
        if rank == 0:
            output, responses = Path(self.output).expanduser(), self._responses(stage, responder)
            if self.grade:
                write_graded(output, responses, len(questions), self.cache_dir)
            else:
                write_jsonl(output, (response.row.original for response in responses))
            print(f"{self.model} on {self.benchmark}\n{summarize(output)}")
            if over := sum(responder.response_limit(len(question.prompt_ids), 1) < 1 for question in questions):
                print(f"Of those, {over:,} had a prompt that fills the model's context, and got no response.")
            print(f"Results: {output}")

    def _responder(self, device: torch.device) -> Responder:
        source = ModelSource(self.model, trust_remote_code=self.trust_remote_code)
        recipe = source.json(RECIPE_FILE)
        require(
            not (self.template and recipe and self.template != recipe["template"]),
            f"template={self.template!r} differs from {recipe.get('template')!r}, which {self.model} was trained with. "
            "Leave the option out.",
        )
        precision = self.precision or ("fp32" if recipe and source.config.dtype == torch.float32 else None)
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, None: fastest_dtype(device)}[precision]
        placement = Placement(device, dtype, self.spread)
        if self.server:
            cache, name = cache_root(self.cache_dir), self.server_model
            return WeightlessResponder(
                self.server, cache, source, self, placement, slots=self.decode_slots, served_name=name
            )
        return Responder(source, self, placement, slots=self.decode_slots, quantization=self.quantization)

    def _problems(self, responder: Responder, *, quietly: bool = False) -> Iterator[Problem]:
        return islice(
            read_benchmark(self.benchmark, self.for_model(vars(responder.prompter.prompting)), quietly=quietly),
            self.limit,
        )

    def _questions(self, responder: Responder) -> list[Question]:
        """Check every row, and keep its prompt alone: LiveCodeBench's tests take gigabytes."""
        questions: list[Question] = []
        seen, checked = Counter[str](), None
        for problem in self._problems(responder):
            if not questions:
                responder.show_prompt(problem)
            if self.grade:
                require_judgeable(problem.gold, problem.where)
                checked = check_tests(problem.gold, problem.where, checked)
            [ids], first = responder.prompt_ids([problem]), seen[problem.id]
            questions += [Question(problem.id, ids, first + n) for n in range(self._samples)]
            seen[problem.id] += self._samples
        require(questions, f"{self.benchmark} has no rows. It needs a header or keys, and at least one question.")
        return questions

    def _responses(self, stage: Stage, responder: Responder) -> Iterator[Response]:
        answers = (answer for table in stage.tables() for answer in table.to_pylist())
        settings = {"model": responder.source.name, "benchmark": self.benchmark} | self._answering.settings(responder)
        for problem in self._problems(responder, quietly=True):
            own = before_a_response(problem.row)
            if problem.answer and "other_answers" not in problem.gold and str(own.get("answer")) != problem.answer:
                own = set_aside(own, ["answer"]) | {"answer": problem.answer}
            for answer in islice(answers, self._samples):
                yield Response(Row(own | answer | settings, problem.where), answer["response"], problem.gold)
