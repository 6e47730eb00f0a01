"""Whether a model is better than the one it started from. Every place that says so takes its words from here."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, Self

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.evaluation.results import Results, read_results
from cgpo_lightning.evaluation.statistics import (
    ALPHA,
    Accuracy,
    Difference,
    Outcomes,
    accuracy,
    best_by_cross_validation,
    difference,
    problems_needed,
)
from cgpo_lightning.log import counted
from cgpo_lightning.run import Run

_COLLAPSED, _LEAST_PROBLEMS = 0.9, 5


@dataclass(frozen=True)
class Responses:
    words: float
    """Their mean length."""
    distinct: int
    commonest: float
    """The share that the commonest one has."""

    @classmethod
    def of(cls, texts: Counter[str]) -> Self:
        words = sum(len(text.split()) * count for text, count in texts.items())
        return cls(words / texts.total(), len(texts), max(texts.values()) / texts.total())


@dataclass(frozen=True)
class Outcome:
    before: Accuracy
    after: Accuracy
    difference: Difference
    note: str = ""
    split: str = "validation"
    candidates: int = 1
    """How many models this one was picked from."""
    survives_choice: bool = True
    """Whether its own p-value is under the level, once that is divided among the candidates."""
    constant: float | None = None
    """The accuracy of the best answer that ignores the question."""
    beats_constant: bool = True
    responses: list[Responses] = field(default_factory=list)
    """Before and after."""
    problems_needed: int | None = None
    test: Outcome | None = None

    @property
    def kind(self) -> Literal["better", "worse", "collapsed", "unclear"]:
        if self.responses and self.responses[1].commonest >= _COLLAPSED and self.after.problems >= _LEAST_PROBLEMS:
            is_new = self.responses[0].commonest < _COLLAPSED or self.difference.value > 0
            if is_new and (self.constant is None or self.after.value <= self.constant or not self.beats_constant):
                return "collapsed"
        if self.difference.significantly_worse:
            return "worse"
        is_gain = self.difference.significantly_better and self.survives_choice and self.beats_constant
        return "better" if is_gain else "unclear"

    @property
    def beats_start(self) -> bool:
        """Test problems took no part in any choice, so they decide where there are some."""
        return (self.test or self).kind == "better"

    @property
    def verdict(self) -> str:
        low, high = 100 * self.difference.low, 100 * self.difference.high
        match self.kind:
            case "better":
                return f"Accuracy rose: the gain is likely between {low:.1f} and {high:.1f} points."
            case "worse":
                return f"Accuracy fell: the loss is likely between {-high:.1f} and {-low:.1f} points."
            case "collapsed":
                return f"The model has collapsed: {self.responses[1].commonest:.0%} of its responses are the same text."
        if self.difference.significantly_better and not self.beats_constant:
            return f"A gain is not shown: the model does not clearly beat a constant answer, at {self.constant:.1%}."
        if self.difference.significantly_better:
            cause = f"the best of {self.candidates} models can be this far ahead by luck"
        else:
            cause = f"the change may be anywhere from {low:+.1f} to {high:+.1f} points"
        size = "this size" if self.difference.value > 0 else "5 points"
        remedy = (
            f" About {self.problems_needed:,} test problems would settle a gain of {size}."
            if self.problems_needed
            else ""
        )
        return f"A gain is not shown: {cause}.{remedy}"

    @property
    def details(self) -> str:
        """What else to know beside the verdict."""
        said = []
        if self.responses:
            old, new = self.responses
            said.append(
                f"The mean length of a response went from {old.words:,.1f} to {new.words:,.1f} words, and the number "
                f"of different responses from {old.distinct:,} to {new.distinct:,}."
            )
        if self.constant is not None and self.beats_constant:
            said.append(f"The best constant answer scores {self.constant:.1%}.")
        return " ".join([*said, self.note]).strip()

    def __str__(self) -> str:
        lines = [f"Accuracy on {counted(self.after.problems, f'{self.split} problem')}"]
        lines += [f"  before  {self.before}", f"  after   {self.after}", f"  change  {self.difference}", self.details]
        if self.test and self.split != "test":
            return "\n".join([*filter(None, lines), "", str(self.test)])
        if self.kind in ("worse", "collapsed"):
            return "\n".join(
                [*filter(None, lines), self.verdict, "Do not use this model. Try a lower model.learning_rate."]
            )
        return "\n".join([*filter(None, lines), self.verdict])

    def record(self) -> dict[str, Any]:
        """As outcome.json holds it."""
        final = self.test or self
        said = {"kind": final.kind, "verdict": final.verdict, "text": str(self), "beats_start": self.beats_start}
        said["significantly_worse"] = final.difference.significantly_worse
        return asdict(self) | said | {"test": self.test and self.test.record()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        given = {one.name: record[one.name] for one in fields(cls) if one.name in record}
        for name, kind in (("before", Accuracy), ("after", Accuracy), ("difference", Difference)):
            given[name] = kind(**{key: value + 0 for key, value in record[name].items()})  # which refuses a text
        given["responses"] = [Responses(**side) for side in record.get("responses", ())]
        given["test"] = record.get("test") and cls.from_record(record["test"])
        return cls(**given)


def judge(
    start: Results, end: Results, *, rivals: Sequence[Outcomes] = (), among: int = 1, constants: Sequence[Outcomes] = ()
) -> Outcome:
    """Compare two models' results on the problems on which both have all their verdicts.

    Args:
        rivals: The outcomes of all the models that `end` was picked from, its own included.
        among: How many models are compared with `start`, where there are no `rivals`.
        constants: The outcomes of constant responses, for problems that have no known answers.
    """
    unjudged = start.unjudged | end.unjudged
    require(
        start.outcomes.keys() - unjudged,
        f"The checker gave no verdict on any problem of {end.path}. Mend it, and run again.",
    )

    def judged(outcomes: Outcomes) -> Outcomes:
        return {problem: verdicts for problem, verdicts in outcomes.items() if problem not in unjudged}

    before, own, among = judged(start.outcomes), judged(end.outcomes), max(among, len(rivals))
    after = best_by_cross_validation(list(map(judged, rivals))) if len(rivals) > 1 else own
    notes = [_brevity_warning(start, end)]
    if (picked := accuracy(own).value) != accuracy(after).value:
        notes.append(f"This model scored {picked:.1%}. The figure above is corrected for the luck in picking it.")
    if unjudged:
        notes.append(f"The checker gave no verdict on {counted(len(unjudged), 'problem')}, which are left out.")
    outcome = Outcome(
        accuracy(before),
        accuracy(after),
        difference(before, after),
        " ".join(filter(None, notes)),
        candidates=among,
        survives_choice=among == 1 or difference(before, own).p_value < ALPHA / among,
        problems_needed=problems_needed(before, after),
    )
    return _with_guessing(outcome, start, end, after, constants)


def _with_guessing(
    outcome: Outcome, start: Results, end: Results, after: Outcomes, constants: Sequence[Outcomes]
) -> Outcome:
    """A model that only learns the format of an answer gains a lot, and knows no more than a constant does."""
    if start.responses and end.responses:
        outcome = replace(outcome, responses=[Responses.of(start.responses), Responses.of(end.responses)])
    if end.answers.keys() >= after.keys():
        [(answer, _)] = Counter(end.answers[problem] for problem in after).most_common(1)
        constants = [*constants, {problem: [end.answers[problem] == answer] for problem in after}]
    if not constants or len(after) < _LEAST_PROBLEMS:
        return outcome
    best = max(({problem: one[problem] for problem in after} for one in constants), key=lambda o: accuracy(o).value)
    share = accuracy(best).value
    return replace(
        outcome,
        constant=share,
        beats_constant=outcome.before.value >= share or difference(best, after).significantly_better,
    )


def _brevity_warning(base: Results, other: Results) -> str:
    """A model can gain by only learning to finish within the length limit."""
    old, new = ({p: sum(right) / len(right) for p, right in side.outcomes.items()} for side in (base, other))
    gained = {problem for problem in new if new[problem] > old[problem]}
    if len(cut_off := gained & base.cut_off_problems) <= len(gained) / 2:
        return ""
    return (
        f"On {len(cut_off):,} of the {counted(len(gained), 'problem')} that improved, the starting model had been cut "
        "off, so a gain may only be one of brevity. Evaluate both models with a higher max_new_tokens."
    )


def read_outcome(run: Run) -> Outcome:
    """Format versions 1 and 2 stored the figures alone. What else a verdict needs is taken from the run's results."""
    try:
        outcome = Outcome.from_record(record := json.loads(run.outcome.read_bytes()))
    except (OSError, KeyError, ValueError, TypeError, AttributeError) as error:
        raise CGPOError(f"{run.outcome} is not as `fit` wrote it ({first_line(error)}). Move it away.") from None
    paths = run.results("before"), run.results("after")
    if "kind" in record or not all(path.exists() for path in paths):
        return outcome
    anew = judge(*map(read_results, paths), among=len(run.step_results()) if "the best of" in outcome.note else 1)
    return replace(anew, before=outcome.before, after=outcome.after, difference=outcome.difference, note=outcome.note)
