"""Measures what `memwatch run` costs a transformers generation loop, beside memray if that is installed.

python -m benchmarks.overhead [ROUNDS]
"""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.throughput import spread
from harness.servers import COMMAND
from memwatch.recording.runs import open_run
from memwatch_runtime.settings import DEFAULT_MODEL

# The loop generates once for each line that it is given, and prints the time and the CPU time that took.
LOOP = f"""
import sys, time, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("{DEFAULT_MODEL}", dtype=torch.float32)
for _ in sys.stdin:
    started, used = time.perf_counter(), time.process_time()
    model.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=96, max_new_tokens=96, do_sample=False)
    print(time.perf_counter() - started, time.process_time() - used, flush=True)
"""


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "loop.py").write_text(LOOP)
        python = sys.executable
        commands = {"alone": [python]} | {
            watch: [*COMMAND, "run", f"--watch={watch}", f"--run-dir={watch}", python]
            for watch in ("counters", "trace")
        }
        if find_spec("memray"):
            commands["memray --native"] = [
                python,
                "-m",
                "memray",
                "run",
                "-q",
                "--native",
                "-o",
                "memray.bin",
            ]
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        loops: dict[str, Any] = {
            name: subprocess.Popen([*x, "loop.py"], cwd=folder, text=True, **pipes)
            for name, x in commands.items()
        }

        def generate(name: str) -> list[float]:
            print(file=loops[name].stdin, flush=True)
            return [float(figure) for figure in loops[name].stdout.readline().split()]

        def agent_seconds() -> tuple[float, float]:
            sample = open_run(Path(folder, "counters")).processes[0].samples[-1]
            return sample.counters["recorder_cpu_ns"] / 1e9, sample.time

        names = list(commands)
        for name in names:
            generate(name)
        before, times = agent_seconds(), []
        for number in range(rounds):
            at = number % len(names)
            times.append({name: generate(name) for name in names[at:] + names[:at]})
        used, seconds = (later - earlier for later, earlier in zip(agent_seconds(), before, strict=True))
        for loop in loops.values():
            loop.communicate()
    for name in names[1:]:
        print(f"{name}: {spread([each[name][0] / each['alone'][0] for each in times], 2)} times as long")
    busy = median(each["alone"][1] / each["alone"][0] for each in times)
    print(
        f"The agent's CPU time: {used / seconds:.2%} of a core, and {used / seconds / busy:.2%} of the loop's"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
