"""A plan as the terminal shows it."""

from typing import Any

from cgpo_lightning.log import aligned, duration
from cgpo_lightning.progress import STAGES

_NAMES = {"rollouts": "continue from the forks", "reward": STAGES["forks"], "loading and saving": "load and save"}


def plan_text(plan: dict[str, Any]) -> str:
    stages = [
        [
            _NAMES.get(s["name"]) or STAGES.get(s["name"], s["name"]),
            f"{s['tokens']:,.0f}" if s["tokens"] else "",
            f"{s['sequences'] or ''}",
            _gib(s["gib"]),
            _time(s),
        ]
        for s in plan["stages"]
    ]
    modes = [
        [
            name,
            m["trains"],
            _gib(m["static_gib"]),
            _gib(m["peak_gib"]),
            *([_time(m), _cost(m)] if m["fits"] else ["does not fit", ""]),
        ]
        for name, m in plan["modes"].items()
    ]
    price = f", at a cost of {_cost(plan)}" if plan["cost"] is not None else ""
    verdict = (
        f"It fits, and takes about {_time(plan)}{price}." if plan["fits"] else f"It does not fit. {plan['remedy']}"
    )
    if plan["cheapest_mode"] not in (None, "as configured"):
        verdict += f" The cheapest mode that fits is {plan['cheapest_mode']}."
    sharded = ", sharded with FSDP" if plan["strategy"] == "fsdp" else ""
    path = "It takes the prefix tree, if a probe of its weights agrees."
    if reason := plan["plain_path_since"]:
        path = f"It takes the plain path, since {reason}. That is slower than the times below, which are the tree's."
    header = ["with --config", "trains", "GiB without activations", "peak GiB", "time"]
    return "\n\n".join(
        [
            f"{plan['policy']} has {plan['billion_weights']:.3g} billion weights. The plan is for {plan['devices']} × "
            f"{plan['device']}{sharded}, with {plan['usable_gib']:.1f} GiB to use on each.\n{path}",
            aligned([["stage", "tokens", "batch size", "peak GiB", "time"], *stages]),
            aligned([[*header, "cost" if price else ""], *modes]),
            f"Measured: {'; '.join(plan['measured'])}.\nAssumed: {'; '.join(plan['assumed'])}.\n"
            "Memory is calculated from the model's config.",
            f"{verdict} It needs {plan['disk_gib']:,.1f} GiB of disk.",
            *filter(None, [plan["probe"]]),
        ]
    )


def _gib(value: float) -> str:
    return f"{value:.1f}" if value else ""


def _time(part: dict[str, Any]) -> str:
    return duration(part["hours"] * 3600)


def _cost(part: dict[str, Any]) -> str:
    return "" if part["cost"] is None else f"{part['cost']:,.2f}"
