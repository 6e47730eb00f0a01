"""What a recipe works with. Each stage is divided among the ranks and stored, and every rank gets all its results."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from cgpo_lightning.grading import Grader, grader_identity, require_gradable
from cgpo_lightning.log import log
from cgpo_lightning.pairs.files import Summary, draft_tables, kept_pairs, require_pairs
from cgpo_lightning.pairs.schema import SIDES
from cgpo_lightning.problems.columns import before_a_response
from cgpo_lightning.problems.held_out import HeldOut
from cgpo_lightning.recipes.branches import pair_text
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.recipes.exploring import Exploration, Explorer, Response
from cgpo_lightning.recipes.interface import Draft
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.recipes.prompts import Prompt, read_prompts
from cgpo_lightning.recipes.samples import SAMPLES_SCHEMA, sample_responses
from cgpo_lightning.recipes.threshold import stage_threshold
from cgpo_lightning.rewards.interface import is_built_in
from cgpo_lightning.sampling.interface import Decoding
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import digest, entry
from cgpo_lightning.storage.fingerprint import Unidentifiable
from cgpo_lightning.storage.shards import Advance, Rows, Stage, Workers, ids_digest


@cache
def _own_code() -> str:
    """A fingerprint knows this package's code only by name, and a stored search must not outlive a change to it."""
    return digest(
        [Path(__file__).with_name(name).read_bytes() for name in ("best_first.py", "sums.py", "exploring.py")]
    )


@dataclass
class Tools:
    corpus: Corpus
    options: DataOptions
    """With every default filled in."""
    responder: Responder
    workers: Workers = field(default_factory=Workers)
    earlier: Sequence[Path] = ()
    """The pairs file of each earlier round."""
    folder: Path | None = None
    """Where stages are stored, if not in the shared cache."""
    summary: Summary = field(default_factory=Summary)
    responses: list[Iterator[tuple[Prompt, list[int]]]] = field(default_factory=list)
    """For each stage that sampled whole responses, a reader of them."""

    def rows(self, *, allow_empty: bool) -> Iterator[pa.Table]:
        """Run the recipe. The summary is complete once the last table has been read."""
        recipe = self.options.recipe
        assert recipe
        try:
            for is_table, drafts in groupby(recipe.grow(self), lambda draft: isinstance(draft, pa.Table)):
                yield from kept_pairs((iter if is_table else draft_tables)(drafts), self.summary)
        finally:
            self.responder.release()
            self.grader.close()
        self.summary.decode_slots = self.responder.slots_used
        require_pairs(self.summary.kept or allow_empty, self.summary)

    @cached_property
    def grader(self) -> Grader:
        return Grader(self.options.cache_dir)

    @cached_property
    def held_out(self) -> HeldOut:
        """The problems that must not be trained on."""
        return self.corpus.held_out(self.options.hold_out)

    @cached_property
    def prompts(self) -> list[Prompt]:
        """This round's share of the samples."""
        return self._shown(read_prompts(self, len(self.earlier)))

    @cached_property
    def all_prompts(self) -> list[Prompt]:
        """The samples of all rounds. Only the first round counts the problems that are left out."""
        return self._shown(read_prompts(replace(self, summary=Summary()) if self.earlier else self, None))

    def _shown(self, prompts: list[Prompt]) -> list[Prompt]:
        if prompts and not self.earlier:
            self.responder.show_prompt(prompts[0].problem)
        return prompts

    def explore(
        self, explorer: Explorer, prompts: Sequence[Prompt], *, budget: float | None = None, **decoding: Any
    ) -> Iterator[tuple[Prompt, list[Response]]]:
        """Each prompt, with all the responses that `explorer` asked for on it.

        Args:
            explorer: A generator function of a prompt. It yields a Start, and is sent the graded Response.
            budget: The most tokens to generate for all the prompts together.
            decoding: The `temperature`, if not that of the options, and how many `alternatives` to record.
        """
        require_gradable([prompt.problem for prompt in prompts], "training with no solution and no data.reward")
        decoding = {"temperature": self.options.temperature, "confidences": False} | decoding
        identity = self.identity_of("the recipe", lambda: explorer), _own_code(), self.grading_key(prompts)
        key = self.sampling_key(prompts), identity, decoding, self.options.max_new_tokens, budget

        def run(span: range, advance: Advance) -> pa.Table:
            share = budget and int(budget * len(span) / len(prompts))
            exploration = Exploration(self.responder, self.grader, self.options, share, advance)
            return exploration.run(explorer, prompts[span.start : span.stop], decoding)

        stage = self.run(self.stage("search", key, len(prompts)), run)

        def read() -> Iterator[tuple[Prompt, list[Response]]]:
            stored = (row for table in stage.tables() for row in table[0].to_pylist())
            return zip(prompts, ([Response(**response) for response in row] for row in stored), strict=True)

        self.responses.append((prompt, response.ids) for prompt, found in read() for response in found)
        return read()

    def tree(self, prompt: Prompt, labels: Mapping[tuple[int, ...], bool]) -> Draft:
        """A row of whole responses to one prompt. `labels` says of each one's ids whether it is chosen."""
        row: Draft = {"prefix_ids": prompt.ids.tolist(), "branch_ids": [*labels], "branch_labels": [*labels.values()]}
        for side in SIDES:
            row[f"{side}_ids"] = next((ids for ids, label in labels.items() if label == (side == "chosen")), None)
        about = {"problem_id": prompt.problem.id, "question": prompt.problem.question, "prompt_length": len(prompt.ids)}
        return row | about | pair_text(row, self.responder)

    @property
    def stored_candidates(self) -> int:
        """More than are usually scored, so that another `data.candidates` can reuse the stage."""
        return max(self.options.candidates + (not self.options.reward), 32)

    def sample(self) -> tuple[Stage, float]:
        """The stage of one response to each prompt, and τ, the quantile of their confidences."""
        options, responder, prompts = self.options, self.responder, self.prompts
        stored = self.stored_candidates
        decoding = Decoding(stop_ids=responder.stop_ids, temperature=options.temperature, top_tokens=stored)
        key = *self.sampling_key(prompts), (options.temperature, options.max_new_tokens, stored)
        stage = self.stream(
            self.stage("samples", key, len(prompts)),
            lambda spans: sample_responses(prompts, spans, responder, decoding, options.max_new_tokens, options.seed),
            SAMPLES_SCHEMA,
        )
        threshold = self.summary.threshold = stage_threshold(stage, options.stop_quantile)
        self.summary.stop_quantile = options.stop_quantile
        responses = (ids for table in stage.tables(["ids"]) for ids in table[0].to_pylist())
        self.responses.append(zip(prompts, responses, strict=True))
        return stage, threshold

    def sample_rows(self) -> Iterator[dict[str, Any]]:
        """Every sampled response, in the layout that `data.samples` reads."""
        for prompt, ids in chain(*self.responses):
            cells = before_a_response(prompt.problem.row)
            text = self.responder.continuation_text(prompt.ids, ids)
            yield cells | {"problem_id": prompt.problem.id, "response": text, "response_ids": ids}

    def stage(self, name: str, key: Any, rows: int) -> Stage:
        """The run's own stages are cut small enough to give each rank a shard."""
        size = self.options.shard_size
        size = min(size, max(1, -(-rows // self.workers.count))) if self.folder else size
        stage = Stage(entry(self.folder or self.corpus.cache, name, key, size), rows, size)
        for span in filter(lambda span: stage.path(span).exists(), stage.spans):
            if stage.notes(span).get("only for") not in (None, self.workers.job):
                stage.path(span).unlink(missing_ok=True)
        return stage

    def _notes(self, usage: Counter[str]) -> dict[str, str]:
        """For a shard that is about to be stored. No other job takes over one whose verdicts may not hold for it."""
        self.responder.confirm()
        return {"usage": json.dumps(usage)} | ({"only for": self.workers.job} if self.grader.may_change else {})

    def run(self, stage: Stage, compute: Callable[[range, Advance], pa.Table]) -> Stage:
        """Each shard keeps what was generated for it, so that the summary is the same with a warm cache."""

        def counted(span: range, advance: Advance) -> pa.Table:
            self.responder.usage.clear()
            return compute(span, advance).replace_schema_metadata(self._notes(self.responder.usage))

        return self._count(stage, stage.run(counted, self.workers))

    def stream(self, stage: Stage, compute: Rows, schema: pa.Schema) -> Stage:
        """For a stage that generates. Each row is a dict, which says under `usage` what was generated for it."""

        def tabulate(rows: list[dict[str, Any]]) -> pa.Table:
            usage = sum((row.get("usage", Counter()) for row in rows), Counter[str]())
            return pa.Table.from_pylist(rows, schema.with_metadata(self._notes(usage)))

        return self._count(stage, stage.stream(compute, tabulate, self.workers))

    def _count(self, stage: Stage, computed: int) -> Stage:
        usage = Counter[str]()
        for span in stage.spans:
            usage.update(json.loads(stage.notes(span).get("usage", "{}")))
        self.summary.count_stage(stage, computed, usage)
        return stage

    def sampling_key(self, prompts: Sequence[Prompt]) -> tuple[Any, ...]:
        """The weights, the prompts and their seeds."""
        given = (ids for p in prompts for ids in (p.ids, () if p.response_ids is None else p.response_ids))
        seeds = [prompt.seed(self.options.seed) for prompt in prompts]
        return self.responder.identity(self.corpus.cache), ids_digest(given), digest(seeds)

    def problems_key(self, prompts: Iterable[Prompt]) -> str:
        reward = self.options.reward
        own = self.options.checker or (reward and not is_built_in(type(reward)))  # these may read any column
        return digest([digest(p.problem.question, p.problem.gold, *[p.problem.row] * bool(own)) for p in prompts])

    def grading_key(self, prompts: Sequence[Prompt]) -> tuple[str, str]:
        """The problems and their grader."""
        return self.problems_key(prompts), (prompts and grader_identity(prompts[0].problem.gold)) or self.workers.job

    def identity_of(self, name: str, identity: Callable[[], Any]) -> Any:
        """What `identity` gives, for a key. If that cannot be hashed, it is a key that no other job has."""
        try:
            digest(found := identity())
        except (Unidentifiable, TypeError) as error:
            log.info("The results of %s are not reused, since %s.", name, error)
            return self.workers.job
        return found
