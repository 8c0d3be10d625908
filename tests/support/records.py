"""Made-up recordings, so that analysis and reports are tested without running anything."""

from dataclasses import replace

from memwatch.ledger import Ledger
from memwatch.recording.records import Batch, Event, Phase, Process, ProcessInfo, Sample
from memwatch.recording.writer import Writer
from memwatch.units import GIB, MIB

START = 1_700_000_000.0


def process(ledgers, status="finished", rank=0, events=(), phases=(), **info):
    """Returns a worker's records, with the given ledgers as samples one second apart."""
    ended = START + len(ledgers) if status in ("finished", "failed") else None
    info = replace(ProcessInfo(100 + (rank or 0), "worker", rank, "node-a", START, ended=ended), **info)
    samples = [Sample(START + second, ledger, {"requests": second}) for second, ledger in enumerate(ledgers)]
    return Process(info, status, samples, list(phases), list(events))


def gpu_ledger(active=0, inside=0, outside=0, **changes):
    """Returns a GPU's ledger. `inside` and `outside` are its unattributed bytes, and `active` is KV."""
    owners = {
        "baseline/context": 600 * MIB,
        "weights": 15 * GIB,
        "kv/active": active,
        "kv/free": 20 * GIB - active,
    }
    total = sum(owners.values()) + inside + outside
    return replace(Ledger("cuda:0", total, owners, total, unattributed_inside_bytes=inside), **changes)


def busy_worker(rank=0, **info):
    """Returns a minute of a worker's records on a GPU, with a spike at 20 s and a budget."""
    ledgers = [
        gpu_ledger(second * 300 * MIB, 3 * GIB * (second == 20), budget_bytes=40 * GIB)
        for second in range(60)
    ]
    events = [Event(START + 30, "eviction", 3, 48 * MIB), Event(START + 45, "preemption", 1, GIB)]
    phases = [Phase(START + 20, "prefill", "cuda:0", 0.25, 1, 38 * GIB, 3 * GIB, shape={"tokens": 4096})]
    return process(ledgers, rank=rank, events=events, phases=phases, **info)


def write(folder, *processes):
    """Writes each process's file into the folder, and returns the paths."""
    paths = []
    for each in processes:
        writer = Writer(folder, each.info)
        writer.write(Batch(each.samples, each.phases, each.events), each.info)
        writer.close()
        paths.append(writer.path)
    return paths
