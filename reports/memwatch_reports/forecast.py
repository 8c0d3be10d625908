"""Defines the result of `memwatch plan`, and renders it as text or JSON."""

import json
from dataclasses import asdict, dataclass

from rich.console import Group, RenderableType

from memwatch import Plan
from memwatch.ledger import HOST
from memwatch.plans import HEADROOM
from memwatch.units import format_bytes
from memwatch_reports.as_json import FORMAT
from memwatch_reports.terminal import plain, plan_table


@dataclass(frozen=True)
class Forecast:
    """How a model's memory would be divided, and how much would fit.

    `plan` and the sizes in bytes are for one rank. The counts of tokens and requests are for one replica.
    """

    model: str
    device: str
    tp_size: int
    dp_size: int
    plan: Plan
    frontend_plan: Plan
    #: The number of tokens that images are scaled down to, if the checkpoint allows more.
    images_scaled_to: int | None
    kv_bytes_per_token: int
    #: The part of `kv_bytes_per_token` that is held only for the last `window` tokens.
    window_bytes_per_token: int
    window: int | None
    cross_bytes_per_image: int
    kv_tokens: int
    context_length: int
    concurrent_requests: int


def as_text(forecast: Forecast) -> RenderableType:
    ranks = forecast.tp_size * forecast.dp_size
    count = forecast.concurrent_requests
    each = ", in each replica" if forecast.dp_size > 1 else ""
    kv = f"KV takes {format_bytes(forecast.kv_bytes_per_token)} a token on a rank."
    if forecast.window:
        lasting = format_bytes(forecast.kv_bytes_per_token - forecast.window_bytes_per_token)
        kv += f" A token more than {forecast.window:,} back keeps {lasting}."
    if forecast.cross_bytes_per_image:
        kv += f" Cross-attention takes {format_bytes(forecast.cross_bytes_per_image)} an image."
    if forecast.images_scaled_to:
        kv += (
            f" Images are scaled down to {forecast.images_scaled_to:,} tokens, below the checkpoint's limit."
        )
    return Group(
        plain(f"{forecast.model} · {forecast.device} · {ranks} rank{'s' * (ranks > 1)}", "bold"),
        "",
        plan_table(forecast.plan),
        "",
        plain(kv),
        plain(
            f"That leaves about {forecast.kv_tokens:,} tokens{each}: {count:,} request{'s' * (count != 1)} "
            f"of {forecast.context_length:,} tokens at once."
        ),
        "",
        plain("The front end, on the host", "bold"),
        "",
        plan_table(forecast.frontend_plan),
    )


def as_json(forecast: Forecast) -> str:
    figures = asdict(forecast)
    del figures["plan"], figures["frontend_plan"]
    ledgers = [
        _ledger(forecast.plan, "worker", 0, forecast.device),
        _ledger(forecast.frontend_plan, "frontend", None, HOST),
    ]
    return json.dumps({"format": FORMAT, "ledgers": ledgers, "findings": [], **figures}, indent=2) + "\n"


def _ledger(plan: Plan, role: str, rank: int | None, device: str) -> dict[str, object]:
    """Returns a plan in the shape of a ledger's JSON."""
    return {
        "pid": None,
        "role": role,
        "rank": rank,
        "device": device,
        "owners": {item: size for item, size in plan.items.items() if item != HEADROOM},
        "total_bytes": plan.total_bytes,
        "peak_bytes": plan.total_bytes,
        "budget_bytes": plan.budget_bytes,
        "unattributed_bytes": 0,
        "unknown": {},
        "headroom_bytes": plan.items[HEADROOM],
        "budget_source": plan.source,
        "estimated": dict.fromkeys(plan.estimated, "not measured"),
    }
