"""One screen of a running program: each process on each device, and the findings. It fits 80 columns."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from memwatch.ledger import HOST, UNATTRIBUTED
from memwatch.units import MIB, format_bytes
from memwatch_reports.owners import colour, in_order
from memwatch_reports.tables import FAR_BUDGET
from memwatch_reports.terminal import plain

TREND_POINTS = 8
_SPARKS, _STALE_SECONDS, _MOST_FINDINGS = "▁▂▃▄▅▆▇█", 3, 4
_FIXED_COLUMNS = 61
Json = Mapping[str, Any]
#: Host, PID and device.
Place = tuple[str, int, str]


def place(ledger: Json) -> Place:
    return ledger["host"], ledger["pid"], ledger["device"]


def render(
    title: str,
    report: Json,
    trends: Mapping[Place, Sequence[int]],
    size: tuple[int, int],
    problem: str = "",
) -> RenderableType:
    """`report` has the shape of `/memory`, and `trends` each ledger's totals so far."""
    width, height = size
    processes = {(process["host"], process["pid"]): process for process in report["processes"]}
    running = [x for x in report["ledgers"] if processes[place(x)[:2]]["status"] == "running"]
    ledgers, findings = running or report["ledgers"], report["findings"]
    requests = sum(process["counters"].get("requests", 0) for process in processes.values())
    head = [title, f"{requests:,} requests" if requests else "", "" if running else "ended"]
    room = max(1, height - 7 - 2 * min(len(findings), _MOST_FINDINGS))
    # If they do not all fit: those with findings, and then the largest.
    named = {finding["pid"] for finding in findings}
    kept = sorted(ledgers, key=lambda x: (x["pid"] not in named, -(x["total_bytes"] or 0)))[:room]
    shown = [ledger for ledger in ledgers if ledger in kept]

    table = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False, header_style="dim")
    spare = max(12, width - _FIXED_COLUMNS)
    names = 16 + min(max(0, spare - 24), max((len(x["name"]) - 16 for x in shown), default=0), 24)
    for name, cells in (
        ("process", max(16, names)),
        ("device", 7),
        ("by owner", bar := spare - max(0, names - 16)),
    ):
        table.add_column(name, width=cells, no_wrap=True)
    for name, cells in (("total", 10), ("budget", 10), ("trend", TREND_POINTS), ("KV", 4)):
        table.add_column(name, width=cells, no_wrap=True, justify="right")
    largest = {
        x["device"] == HOST: x["total_bytes"] or 0 for x in sorted(shown, key=lambda x: x["total_bytes"] or 0)
    }
    for ledger in shown:
        stale = running and ledger.get("age_seconds", 0) > _STALE_SECONDS
        is_main = ledger is next(x for x in ledgers if place(x)[:2] == place(ledger)[:2])
        table.add_row(
            plain(_short(ledger, max(16, names)), "bold red" if ledger["pid"] in named else ""),
            plain(ledger["device"]),
            _bar(ledger, largest[ledger["device"] == HOST], bar),
            format_bytes(ledger["total_bytes"]),
            format_bytes(ledger["budget_bytes"]) if ledger["budget_bytes"] else Text("-", "dim"),
            Text("silent", "bold red") if stale else _trend(trends.get(place(ledger), ())),
            _kv_use(processes[place(ledger)[:2]]["counters"])
            if is_main and ledger["role"] == "worker"
            else "",
        )
    heading = plain(" · ".join(filter(None, head)), "bold")
    parts: list[RenderableType] = [_one_line(heading), _one_line(plain(problem, "bold red")), table]
    parts += [Text(f"and {len(ledgers) - len(shown)} smaller", "dim")] * (len(shown) < len(ledgers))
    parts += [_legend(shown), Text("" if findings else "No findings.", "dim")]
    for finding in findings[:_MOST_FINDINGS]:
        line = plain(f"{finding['kind']}: ", "bold red") + plain(
            " ".join(finding["message"].split()), "not bold default"
        )
        line.truncate(2 * width - 16, overflow="ellipsis")
        parts.append(line)
    parts += [Text(f"and {len(findings) - _MOST_FINDINGS} more", "dim")] * (len(findings) > _MOST_FINDINGS)
    return Group(*parts)


def _one_line(text: Text) -> Text:
    text.no_wrap, text.overflow = True, "ellipsis"
    return text


def _short(ledger: Json, cells: int) -> str:
    """The end of a name tells most."""
    name = ledger["name"]
    return str(name if len(name) <= cells else "…" + name[1 - cells :])


def _families(ledger: Json) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for owner, size in (ledger["owners"] | {UNATTRIBUTED: ledger["unattributed_bytes"] or 0}).items():
        name = "baseline" if owner.startswith("baseline/") else owner
        sizes[name] = sizes.get(name, 0) + max(0, size)
    return {owner: sizes[owner] for owner in in_order(sizes)}


def _bar(ledger: Json, largest: int, cells: int) -> Text:
    """Against its budget or, if it has none or that is far off, the `largest` total of its kind."""
    sizes, budget = _families(ledger), ledger["budget_bytes"] or 0
    is_far = budget > FAR_BUDGET * largest
    whole, cells = (largest, cells - 2) if is_far or not budget else (budget, cells)
    bar, held, whole = Text(), 0, max(1, whole, sum(sizes.values()))
    for owner, size in sizes.items():
        held += size
        bar.append("█" * (round(held / whole * cells) - len(bar)), colour(owner))
    if held and not bar:
        bar.append("▏", colour(max(sizes, key=sizes.__getitem__)))
    return bar.append("·" * (cells - len(bar)) * bool(budget) + "·»" * is_far, "dim")


def _legend(ledgers: Sequence[Json]) -> Text:
    owners = [
        x
        for ledger in ledgers
        for x, size in _families(ledger).items()
        if size * 100 > (ledger["total_bytes"] or 0)
    ]
    return Text("  ").join(
        Text.assemble(("■", colour(owner)), plain(owner, "dim")) for owner in in_order(owners)
    )


def _trend(totals: Sequence[int]) -> Text:
    """From its lowest to its highest, but flat within 1%."""
    count = min(TREND_POINTS, len(totals))
    points = [max(totals[len(totals) * at // count : len(totals) * (at + 1) // count]) for at in range(count)]
    low = min(points, default=0)
    span = max(max(points, default=0) - low, low // 100, MIB)
    return Text("".join(_SPARKS[(point - low) * 7 // span] for point in points))


def _kv_use(counters: Json) -> str:
    pages = sum(size for name, size in counters.items() if name.startswith("kv_pages_"))
    if pages:
        return f"{counters['kv_pages_active'] / pages:.0%}"
    return f"{counters['kv_use_ppm'] / 1e6:.0%}" if "kv_use_ppm" in counters else "?"
