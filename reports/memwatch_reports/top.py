"""One screen of a running program: each process on each device, and the findings. It fits 80 columns."""

from collections.abc import Mapping, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from memwatch.ledger import HOST, UNATTRIBUTED
from memwatch.units import MIB, format_bytes
from memwatch_reports import answers, states
from memwatch_reports.owners import colour, in_order
from memwatch_reports.states import Json
from memwatch_reports.tables import FAR_BUDGET
from memwatch_reports.terminal import answer_line, conclusion_line, notice_line, plain

TREND_POINTS = 8
_SPARKS, _MOST_FINDINGS, _MOST_ANSWERS = "▁▂▃▄▅▆▇█", 4, 4
#: The states that are shown in place of a trend, each with its text and style.
_MARKS = {state: (state, "bold red") for state in ("lost", "silent", "killed", "failed")} | {
    "unreachable": ("silent", "bold red"),
    "paused": ("paused", "bold yellow"),
}
_FIXED_COLUMNS = 61
#: Host, PID and device.
Place = tuple[str, int, str]


def place(ledger: Json) -> Place:
    return ledger["host"], ledger["pid"], ledger["device"]


def render(
    title: str,
    report: Json,
    trends: Mapping[Place, Sequence[int]],
    size: tuple[int, int],
    lost: states.Notice | None = None,
) -> RenderableType:
    """`report` has the shape of `/memory`, and `trends` each ledger's totals so far.

    `lost` is given if the report is an earlier one, because the latest could not be read.
    """
    width, height = size
    processes = {(process["host"], process["pid"]): process for process in report["processes"]}
    is_going = any(process["status"] == "running" for process in processes.values())
    ledgers = [x for x in report["ledgers"] if not is_going or _is_listed(processes[place(x)[:2]])]
    findings = report["findings"]
    requests = sum(process["counters"].get("requests", 0) for process in processes.values())
    head = [title, f"{requests:,} requests" if requests else ""]
    notices = [lost] if lost else _notices(report, is_going)
    above = [notice_line(notice) for notice in notices]
    below = _verdicts(report, width, is_stale=any(x.state in (*states.STALE, "lost") for x in notices))
    room = max(1, height - 5 - sum(-(-len(line) // width) for line in (*above, *below)))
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
        state = "lost" if lost else processes[place(ledger)[:2]]["state"]
        is_main = ledger is next(x for x in ledgers if place(x)[:2] == place(ledger)[:2])
        table.add_row(
            plain(_short(ledger, max(16, names)), "bold red" if ledger["pid"] in named else ""),
            plain(ledger["device"]),
            _bar(ledger, largest[ledger["device"] == HOST], bar),
            format_bytes(ledger["total_bytes"]),
            format_bytes(ledger["budget_bytes"]) if ledger["budget_bytes"] else Text("-", "dim"),
            plain(*_MARKS[state]) if state in _MARKS else _trend(trends.get(place(ledger), ())),
            _kv_use(processes[place(ledger)[:2]]["counters"])
            if is_main and ledger["role"] == "worker"
            else "",
        )
    heading = plain(" · ".join(filter(None, head)), "bold")
    parts: list[RenderableType] = [_one_line(heading), *(above or [Text()]), table]
    parts += [Text(f"and {len(ledgers) - len(shown)} smaller", "dim")] * (len(shown) < len(ledgers))
    return Group(*parts, _legend(shown), *below)


def _is_listed(process: Json) -> bool:
    """While a run goes on, a child that has ended leaves the screen, but a rank that was lost stays."""
    return bool(
        process["status"] == "running"
        or (process["role"] != "other" and process["status"] in ("killed", "failed"))
    )


def _notices(report: Json, is_going: bool) -> list[states.Notice]:
    if is_going:
        return states.notices(report["processes"], report["paused"], live=True)
    age = min((x["age_seconds"] for x in report["processes"] if x["age_seconds"] is not None), default=None)
    return [states.Notice("over", "Not live: the recording has ended.", age)]


def _verdicts(report: Json, width: int, *, is_stale: bool) -> list[Text]:
    """The first findings, or else the conclusion, and then the answers about growth."""
    findings, growth = report["findings"], answers.lines(report["growth"], most=_MOST_ANSWERS)
    lines = [
        plain(f"{x['kind']}: ", "bold red") + plain(" ".join(x["message"].split()), "not bold default")
        for x in findings[:_MOST_FINDINGS]
    ]
    lines += [Text(f"and {len(findings) - _MOST_FINDINGS} more", "dim")] * (len(findings) > _MOST_FINDINGS)
    if not findings:
        lines.append(
            conclusion_line(answers.conclusion(report["growth"], report["notes"], is_stale=is_stale))
        )
    lines += map(answer_line, growth[:_MOST_ANSWERS])
    if rest := growth[_MOST_ANSWERS:]:
        lines.append(plain(f"and more that are: {', '.join(dict.fromkeys(x.verdict for x in rest))}", "dim"))
    for line in lines:
        line.truncate(2 * width - 16, overflow="ellipsis")
    return lines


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
