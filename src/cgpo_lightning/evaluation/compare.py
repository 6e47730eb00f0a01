"""The `compare` verb."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.run import Run
from cgpo_lightning.storage.atomic import write_text
lazy from cgpo_lightning.charts import intervals
lazy from cgpo_lightning.evaluation.results import Results, brevity_warning, missing_verdicts, read_results
lazy from cgpo_lightning.evaluation.statistics import accuracy, difference

Table = list[list[str]]


def compare(
    base: str, others: list[str], markdown: str | None = None, plot: str | None = None, option: str | None = None
) -> None:
    """Compare results with a base model's, problem by problem.

    Args:
        base: The base model's results, from `evaluate` or `grade`.
        others: One or more results files for the same problems.
        markdown: A .md file to write the table to.
        plot: An .svg file in which to plot accuracy against `option`.
        option: The swept option, such as data.stop_quantile. Its value is read from each run's config.yaml.
    """
    require(others, "compare needs a second results file: cgpo compare BASE_RESULTS OTHER_RESULTS...")
    require(bool(plot) == bool(option), "plot and option go together: --plot sweep.svg --option data.stop_quantile.")
    # The endings also keep a slip on the command line from overwriting a results file.
    require(not plot or plot.lower().endswith(".svg"), f"plot={plot} must end in .svg.")
    require(not markdown or markdown.lower().endswith((".md", ".markdown")), f"markdown={markdown} must end in .md.")
    first, *rest = everything = [read_results(path) for path in (base, *others)]
    for other in rest:
        _require_same_problems(first, other)
    points = [(_option_value(other, option), accuracy(other.outcomes)) for other in rest] if option else []

    names = _names([results.path for results in everything])
    table, notes = _table(everything, names), _notes(everything, names)
    print(_as_text(table), "", *notes, sep="\n")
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


def _names(paths: Sequence[Path]) -> list[str]:
    stems = [path.stem for path in paths]
    return stems if len(set(stems)) == len(stems) else list(map(str, paths))


def _table(everything: Sequence[Results], names: Sequence[str]) -> Table:
    base = everything[0]
    table = [["Results", "Accuracy (%)", "95% interval", "Difference", "Paired 95% interval", "p-value", "Cut off"]]
    for name, results in zip(names, everything, strict=True):
        score = accuracy(results.outcomes)
        row = [name, f"{100 * score.value:.1f}", f"{100 * score.low:.1f} to {100 * score.high:.1f}"]
        if results is base:
            row += ["base", "", ""]
        else:
            change = difference(base.outcomes, results.outcomes)
            row += [f"{100 * change.value:+.1f}", f"{100 * change.low:+.1f} to {100 * change.high:+.1f}"]
            row += ["< 0.001" if change.p_value < 0.001 else f"{change.p_value:.3f}"]
        table.append([*row, "" if results.cut_off is None else f"{results.cut_off:,}"])
    return table if any(results.cut_off is not None for results in everything) else [row[:-1] for row in table]


def _notes(everything: Sequence[Results], names: Sequence[str]) -> list[str]:
    base = everything[0]
    source = f" ({', '.join(sorted(base.benchmarks))})" if base.benchmarks else ""
    notes = [f"Problems: {len(base.outcomes):,}{source}. Differences are in points, paired by problem."]
    notes += filter(None, map(missing_verdicts, everything))
    for name, other in zip(names[1:], everything[1:], strict=True):
        unlike, change = _unlike_settings(base, other), difference(base.outcomes, other.outcomes)
        if not unlike:
            notes.append(f"{name}: {change.verdict(len(base.outcomes))} {brevity_warning(base, other)}".strip())
        if change.significantly_worse:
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


def _as_text(table: Table) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths, strict=True)]).rstrip() for name, *cells in table
    )


def _as_markdown(table: Table) -> str:
    header, *rows = ([_escape(name), *cells] for name, *cells in table)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---", *["---:"] * (len(header) - 1)], *rows])


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))


def _run_config(results: Results) -> Path:
    """The run that exported the model; else the one in whose folder the results lie."""
    exports = [Path(model).expanduser() for model in results.models if len(results.models) == 1]
    runs = [export.parent for export in exports if export == Run(export.parent).model] + [
        *results.path.absolute().parents[:2]
    ]
    for run in runs:
        if Run(run).config.is_file():
            return Run(run).config
    raise CGPOError(
        f"{results.path}: no run folder found for its model ({', '.join(sorted(results.models)) or 'not named'}). "
        "Evaluate RUN/model, or move the results file into the run's folder, beside config.yaml."
    )


def _option_value(results: Results, option: str) -> str:
    path = _run_config(results)
    try:
        value = yaml.safe_load(path.read_bytes())
        require(value, f"{path} is empty. Restore the file that `fit` wrote.")
    except yaml.YAMLError as error:
        raise CGPOError(f"{path} is not valid YAML ({first_line(error)}). Restore the file that `fit` wrote.") from None
    for key in option.split("."):
        value = {**(value.get("init_args") or {}), **value} if isinstance(value, dict) else {}
        require(key in value, f"option={option}: {path} has no `{key}` there. It has: {', '.join(value) or 'a value'}.")
        value = value[key]
    if isinstance(value, dict):
        require("class_path" in value, f"option={option} is a section. Add one of its keys: {', '.join(value)}.")
        return str(value["class_path"]).rpartition(".")[2]
    return "null" if value is None else str(value)
