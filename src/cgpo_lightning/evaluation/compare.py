"""The `compare` verb."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cgpo_lightning.errors import require
from cgpo_lightning.log import aligned
from cgpo_lightning.storage.atomic import write_text
lazy from cgpo_lightning.charts import intervals
lazy from cgpo_lightning.evaluation.results import Results, missing_verdicts, read_results, row_id
lazy from cgpo_lightning.evaluation.run_options import differing_options, label, option_value, seed_groups
lazy from cgpo_lightning.evaluation.statistics import accuracy, difference
lazy from cgpo_lightning.evaluation.verdict import judge
lazy from cgpo_lightning.problems.columns import as_given
lazy from cgpo_lightning.storage.tables import read_rows

Table = list[list[str]]
Groups = list[tuple[str, set[str]]]
MOST_VALUES = 1000


def compare(
    base: str,
    others: list[str],
    markdown: str | None = None,
    plot: str | None = None,
    option: str | None = None,
    by: str | None = None,
) -> None:
    """Compare results with a base model's, problem by problem.

    Args:
        base: The base model's results, from `evaluate` or `grade`.
        others: One or more results files for the same problems.
        markdown: A .md file to write the table to.
        plot: An .svg file in which to plot accuracy against `option`.
        option: The swept option, such as data.stop_quantile. Its value is read from each run's config.yaml.
        by: A column of the problems. The table gets a row for each of its values.
    """
    require(others, "compare needs a second results file: cgpo compare BASE_RESULTS OTHER_RESULTS...")
    require(bool(plot) == bool(option), "plot and option go together: --plot sweep.svg --option data.stop_quantile.")
    # The endings also keep a slip on the command line from overwriting a results file.
    require(not plot or plot.lower().endswith(".svg"), f"plot={plot} must end in .svg.")
    require(not markdown or markdown.lower().endswith((".md", ".markdown")), f"markdown={markdown} must end in .md.")
    first, *rest = everything = [read_results(path) for path in (base, *others)]
    for other in rest:
        _require_same_problems(first, other)
    points = [(option_value(other, option), accuracy(other.outcomes)) for other in rest] if option else []

    options = differing_options(rest)
    names = _names([results.path for results in everything], ["", *map(label, options)])
    notes = _notes(everything, names)
    for name, places in seed_groups(options):
        seeds = [rest[place] for place in places]
        pooled = {problem: [v for seed in seeds for v in seed.outcomes[problem]] for problem in first.outcomes}
        everything.append(Results(first.path, pooled, unjudged=set().union(*(seed.unjudged for seed in seeds))))
        names.append(name)
        scores = [accuracy(seed.outcomes).value for seed in seeds]
        notes.append(
            f"{name}: they range from {min(scores):.1%} to {max(scores):.1%}. "
            "The intervals cover the choice of problems, and not that of seeds."
        )
    table = _table(everything, names, _groups(first, by) if by else [])
    notes += ["With a row for each value, some small p-values are expected by luck."] * bool(by)
    print(aligned(table), "", *notes, sep="\n")
    if markdown:
        write_text(Path(markdown).expanduser(), "\n\n".join([_as_markdown(table), *map(_escape, notes)]) + "\n")
        print(f"Wrote {markdown}.")
    if plot and option:
        points.sort(key=lambda point: _order(point[0]))
        write_text(Path(plot).expanduser(), intervals(points, accuracy(first.outcomes), option, "accuracy"))
        print(f"Wrote {plot}.")


def _order(value: str) -> tuple[float, str]:
    try:
        return float(value), value
    except ValueError:
        return math.inf, value


def _require_same_problems(base: Results, other: Results) -> None:
    shared = len(base.outcomes.keys() & other.outcomes.keys())
    require(
        shared == len(base.outcomes) == len(other.outcomes),
        f"{base.path} and {other.path} hold different problems ({len(base.outcomes):,} and {len(other.outcomes):,}, "
        f"of which {shared:,} are in both). Evaluate both models on the same problems, with the same question column.",
    )
    both = [(golds, other.golds[problem]) for problem, golds in base.golds.items() if problem in other.golds]
    unlike = sum(
        ours != theirs and min(ours).startswith("row") == min(theirs).startswith("row") for ours, theirs in both
    )
    require(
        not unlike,
        f"{base.path} and {other.path} were graded against different gold answers, on {unlike:,} of their problems. "
        "Evaluate both on one file, or put the same answers in both and run `grade`.",
    )


def _names(paths: Sequence[Path], labels: Sequence[str]) -> list[str]:
    """The first way of naming that tells all the files apart."""
    stems = [path.stem for path in paths]
    labelled = [label or stem for label, stem in zip(labels, stems, strict=True)]
    return next((names for names in (labelled, stems) if len(set(names)) == len(names)), list(map(str, paths)))


def _groups(base: Results, column: str) -> Groups:
    """A label for each value, and the problems that have it."""
    groups, name = defaultdict(set), column.strip().lower()
    for position, row in enumerate(read_rows(base.path)):
        given = as_given(row)
        value = (given if given.nested(name) is not None else row).nested(name)
        groups[" ".join(str("" if value is None else value).split())].add(row_id(row, position))
    require(any(groups), f"by={column}: {base.path} has no such column. It has: {', '.join(row)[:200]}.")
    require(len(groups) <= MOST_VALUES, f"by={column} has over {MOST_VALUES:,} values. Name a column with fewer.")
    return [
        (f"  {column}={value[:60]} ({len(groups[value]):,})", groups[value]) for value in sorted(groups, key=_order)
    ]


def _table(everything: Sequence[Results], names: Sequence[str], groups: Groups) -> Table:
    base = everything[0]
    table = [["Results", "Accuracy (%)", "95% interval", "Difference", "Paired 95% interval", "p-value", "Cut off"]]
    for name, results in zip(names, everything, strict=True):
        cut_off = "" if results.cut_off is None else f"{results.cut_off:,}"
        table.append([name, *_figures(base, results, set(base.outcomes)), cut_off])
        table += ([value, *_figures(base, results, problems), ""] for value, problems in groups)
    return table if any(results.cut_off is not None for results in everything) else [row[:-1] for row in table]


def _figures(base: Results, results: Results, problems: set[str]) -> list[str]:
    if not (judged := problems - base.unjudged - results.unjudged):
        return [""] * 5
    before, after = ({problem: side.outcomes[problem] for problem in judged} for side in (base, results))
    score, change = accuracy(after), difference(before, after)
    figures = [f"{100 * score.value:.1f}", f"{100 * score.low:.1f} to {100 * score.high:.1f}"]
    if results is base:
        return [*figures, "base", "", ""]
    figures += [f"{100 * change.value:+.1f}", f"{100 * change.low:+.1f} to {100 * change.high:+.1f}"]
    return [*figures, "< 0.001" if change.p_value < 0.001 else f"{change.p_value:.3f}"]


def _notes(everything: Sequence[Results], names: Sequence[str]) -> list[str]:
    base = everything[0]
    source = f" ({', '.join(sorted(base.benchmarks))})" if base.benchmarks else ""
    notes = [f"Problems: {len(base.outcomes):,}{source}. Differences are in points, paired by problem."]
    notes += filter(None, map(missing_verdicts, everything))
    for name, other in zip(names[1:], everything[1:], strict=True):
        unlike, outcome = _unlike_settings(base, other), judge(base, other, among=len(everything) - 1)
        if flipped := sum(other.verdicts.get(key, right) != right for key, right in base.verdicts.items()):
            notes.append(
                f"Warning: {name} and the base have different verdicts on the same response, in {flipped:,} cases, "
                "so they were not graded alike. Run `grade` on both."
            )
        elif not unlike:
            notes.append(f"{name}: {outcome.verdict} {outcome.details}".strip())
        if outcome.difference.significantly_worse and not flipped:
            notes.append(
                f"{name} scored significantly lower, under other settings."
                if unlike
                else f"{name} is significantly worse than the base."
            )
        if _checker_is_unproven(base, other):
            notes.append(
                f"{name} and the base name the same checker, but one is from an earlier release, so an edit to the "
                "checker cannot be ruled out. To be sure, run `grade` on both."
            )
        if unlike:
            notes.append(
                f"Warning: {name} has {'; '.join(unlike)}. The difference includes the effect of that, so it does not "
                "show which model is better. Evaluate both with the same settings."
            )
    return notes


def _unlike_settings(base: Results, other: Results) -> list[str]:
    """Those that both files record. Another seed is only another draw."""
    ignored = {"seed", "grader"} if _checker_is_unproven(base, other) else {"seed"}
    names = sorted(base.settings.keys() & other.settings.keys() - ignored)
    spelled = {name: [", ".join(map(repr, sorted(side.settings[name]))) for side in (other, base)] for name in names}
    return [f"the {name} {theirs} and the base {ours}" for name, (theirs, ours) in spelled.items() if theirs != ours]


def _checker_is_unproven(base: Results, other: Results) -> bool:
    """A checker is recorded as "NAME source HASH". Format version 2 wrote "NAME HASH", with a hash of its bytecode."""
    ours, theirs = (min(side.settings.get("grader", [""])).split() for side in (base, other))
    return ours[:1] == theirs[:1] and {len(ours), len(theirs)} == {2, 3}


def _as_markdown(table: Table) -> str:
    header, *rows = ([_escape(name), *cells] for name, *cells in table)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---", *["---:"] * (len(header) - 1)], *rows])


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))
