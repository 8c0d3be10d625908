"""What a fork and a short Python subprocess cost under `memwatch run`: python -m benchmarks.children"""

import argparse
import json
import subprocess
import sys
import tempfile

from benchmarks.servers import COMMAND

#: It waits first, so that its own agent has started, as in a program that has run for a while.
_PROGRAM = """
import json, os, subprocess, sys, time

def fork():
    os.waitpid(os.fork() or os._exit(0), 0)

def spawn():
    subprocess.run([sys.executable, "-c", "pass"], check=True)

def best(work, times):
    seconds = []
    for _ in range(times):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return min(seconds)

time.sleep(1.5)
print(json.dumps({"fork": best(fork, 300), "subprocess": best(spawn, 60)}))
"""
_MOST = {"fork": 3, "subprocess": 2}


def measure(command: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, check=True)
    return dict(json.loads(done.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the interpreter of the watched program")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    alone = [options.python, "-c", _PROGRAM]
    rounds = [(measure(alone), measure([*COMMAND, "run", "--", *alone])) for _ in range(options.rounds)]
    print("| Child | Alone | Under `memwatch run` | Ratio | At most |\n|---|---|---|---|---|")
    for name, most in _MOST.items():
        before, after = (min(each[side][name] for each in rounds) for side in (0, 1))
        print(f"| {name} | {before * 1e3:.2f} ms | {after * 1e3:.2f} ms | {after / before:.2f} | {most} |")


if __name__ == "__main__":
    main()
