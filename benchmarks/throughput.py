"""Measures memwatch beside `--watch off` and beside any peers, in interleaved rounds.

python -m benchmarks.throughput --peer llama.cpp=http://127.0.0.1:8080 [-- SERVE OPTIONS]
"""

import argparse
import secrets
import statistics
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

from benchmarks.servers import Server, serving
from benchmarks.workloads import WORKLOADS, Workload, tokens_per_second

_WARM_UP = Workload(streams=2, requests=2, shared_tokens=0, own_tokens=64, output_tokens=8)


def compare(ours: Server, others: Mapping[str, str], workloads: Sequence[str], rounds: int, seed: str) -> str:
    """A Markdown table. Each ratio is taken within a round, because a machine's speed drifts."""
    urls = {"memwatch": ours.url, **others}
    for url in urls.values():
        tokens_per_second(url, _WARM_UP, seed)
    header = ["Workload", *(f"{name}, tokens/s" for name in urls), *(f"Ratio to {name}" for name in others)]
    rows = [[*header, "Recorder CPU / step time"], ["---"] * (len(header) + 1)]
    for workload in workloads:
        rates: dict[str, list[float]] = {name: [] for name in urls}
        spent: Counter[str] = Counter()
        for number in range(rounds):
            first = number % len(urls)  # Nobody always goes first.
            for name in [*urls][first:] + [*urls][:first]:
                before = _counters(ours)
                rates[name].append(
                    tokens_per_second(urls[name], WORKLOADS[workload], f"{seed}{workload}{number}")
                )
                if name == "memwatch":
                    spent += _counters(ours) - before
            latest = ", ".join(f"{name} {values[-1]:.1f}" for name, values in rates.items())
            print(f"{workload}, round {number + 1}: {latest}", file=sys.stderr)
        ratios = [[a / b for a, b in zip(rates["memwatch"], rates[name], strict=True)] for name in others]
        cells = [
            *(spread(values, 0) for values in rates.values()),
            *(spread(values, 2) for values in ratios),
        ]
        rows.append([workload, *cells, f"{spent['recorder_cpu_ns'] / spent['phase_ns']:.2%}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _counters(server: Server) -> Counter[str]:
    """Summed over the worker and the front end."""
    return sum((Counter(process["counters"]) for process in server.memory()["processes"]), Counter())


def spread(values: Sequence[float], decimals: int) -> str:
    return (
        f"{statistics.median(values):.{decimals}f} ({min(values):.{decimals}f} to {max(values):.{decimals}f})"
    )


def _peer(text: str) -> tuple[str, str]:
    name, _, url = text.rpartition("=")
    return name or url, url.removesuffix("/").removesuffix("/v1")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", action="append", type=_peer, default=[], metavar="[NAME=]URL")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument(
        "--seed", default=secrets.token_hex(4), help="default: new, so that no peer has it cached"
    )
    parser.add_argument("serve", nargs="*", help="options for both memwatch servers")
    options = parser.parse_args()
    with serving(*options.serve) as ours, serving(*options.serve, "--watch=off") as unwatched:
        others = {"--watch off": unwatched.url, **dict(options.peer)}
        print(compare(ours, others, options.workload or [*WORKLOADS], options.rounds, options.seed))
    print(f"\nMedian (least to most) of {options.rounds} rounds, seed {options.seed}.")


if __name__ == "__main__":
    main()
