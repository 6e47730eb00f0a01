"""The `report` verb: one pass over the pairs, and one self-contained page."""

from collections import Counter
from functools import cache
from pathlib import Path

lazy import pyarrow as pa
lazy from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.run import Run
from cgpo_lightning.sharing import HIDDEN
from cgpo_lightning.storage.atomic import write_text
lazy from cgpo_lightning.report import figures
lazy from cgpo_lightning.report.batches import read_batches, read_summary
lazy from cgpo_lightning.report.changes import read_changes
lazy from cgpo_lightning.report.contents import RunContents, read_run
lazy from cgpo_lightning.report.first_errors import FirstErrors
lazy from cgpo_lightning.report.kinds import KINDS
lazy from cgpo_lightning.report.pair_statistics import PairStatistics
lazy from cgpo_lightning.report.sample import SEED, Sample


def report(source: str, output: str | None = None, first_errors: str | None = None) -> None:
    """Write a page that shows a run's outcome, its pairs and their statistics. It opens with no network.

    Args:
        source: A run folder, or a pairs file.
        output: The HTML file to write. By default report.html in the run folder, or beside the pairs file.
        first_errors: A file that marks the first error of wrong responses. Each row names a response by `pair`,
            `problem_id` or `question` (with `sample` if there are several), and gives the error's `offset` or `quote`.
    """
    path = Path(source).expanduser()
    require(path.exists(), f"{source}: no such file or folder. Give a run folder or a pairs file.")
    pairs = Run(path).pairs if path.is_dir() else path
    require(pairs.exists(), f"{source} holds no pairs.parquet. Give the folder of one run, or a pairs file.")
    target = Path(output).expanduser() if output else _default_output(path)
    require(
        target.suffix.lower() in (".html", ".htm") and not target.is_dir(),
        f"--output={target} is not an HTML file. Give a name such as report.html.",
    )
    page = _render(path, pairs, FirstErrors(first_errors) if first_errors else None)
    try:
        write_text(target, page)
    except OSError as error:
        raise CGPOError(f"{target} cannot be written ({error.strerror}). Choose another place with --output.") from None
    print(f"Report: {target}")


def _default_output(path: Path) -> Path:
    if path.is_dir():
        return Run(path).report
    return (path.with_suffix("") if path.suffix.lower() == ".gz" else path).with_suffix(".html")


def _without_replays(batch: pa.RecordBatch, stats: PairStatistics) -> pa.RecordBatch:
    """The search trains on a response again in later rounds."""
    kept = batch.filter([problem not in stats.tree_problems for problem in batch["problem_id"].to_pylist()])
    numbers = pa.array(range(stats.pairs + 1, stats.pairs + len(kept) + 1), pa.int64())
    return kept.set_column(kept.schema.get_field_index("pair"), "pair", numbers)


@cache
def _page() -> Template:
    loader = PackageLoader(__package__, "assets")
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["number"] = lambda value, spec=",": format(value, spec).replace("-", "−")
    return templates.get_template("page.html")


def _render(source: Path, pairs: Path, errors: FirstErrors | None) -> str:
    run = read_run(Run(source)) if source.is_dir() else RunContents()
    files = Run(source).all_pairs() if source.is_dir() else [pairs]
    rounds = list(map(read_summary, files))
    summary = dict(rounds[0])
    for later in rounds[1:]:
        summary |= {name: (summary[name] or 0) + (later[name] or 0) for name in ("responses", "cut_off")}
        summary["dropped"] = dict(Counter(summary["dropped"]) + Counter(later["dropped"]))
    stats, sample = PairStatistics(), Sample()
    filled = [file for file, counts in zip(files, rounds, strict=True) if counts.get("kept") != 0]
    replays = summary.get("problems")
    for batch in (batch for file in filled for batch in read_batches(file, stats.pairs)):
        batch = _without_replays(batch, stats) if replays else batch
        stats.add(batch)
        sample.add(batch)
        if errors:
            errors.add(batch)
    if replays:  # a problem that one round did not solve may have been solved by a later one
        summary["dropped"] |= {"not solved": summary["problems"] - len(stats.tree_problems)}
    if errors:
        require(stats.built, f"--first_errors needs confidences, and {pairs} has none. Use pairs from `cgpo build`.")
        require(errors.placed, f"{errors.source} marks no response in {pairs}. Check that it was made for these pairs.")
    return _page().render(
        name=source.resolve().name,
        hidden=HIDDEN,
        is_run=source.is_dir(),
        run=run,
        summary=summary,
        rounds=rounds if rounds[0].get("solved") or len(rounds) > 1 else [],
        changes=read_changes(Run(source)) if source.is_dir() else None,
        stats=stats,
        sample=sample,
        seed=SEED,
        errors=errors,
        kinds=KINDS,
        main_curves=figures.curves(run, figures.MAIN_CURVES),
        more_curves=figures.curves(run, figures.MORE_CURVES),
        pair_figures=figures.pair_figures(stats),
        stop_curve=figures.stop_curve(stats, summary.get("stop_quantile")) if stats.built else None,
    )
