"""Measures what a fork and a short Python subprocess cost under `memwatch run`.

python -m benchmarks.children
"""

import argparse
import subprocess
import sys
import tempfile

from harness.servers import COMMAND

#: The program waits first, so that its agent has started, unless it is too small to get one.
_PROGRAM = """
import os, sys, time

held = bytes([1]) * (int(sys.argv[1]) << 20)

def fork():
    os.waitpid(os.fork() or os._exit(0), 0)

def spawn():
    import subprocess
    subprocess.run([sys.executable, "-c", "pass"], check=True)

def best(work, times):
    seconds = []
    for _ in range(times):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return min(seconds)

time.sleep(1.5)
print(best(fork, 400), best(spawn, 50))
"""
_MOST = {"fork": 3, "subprocess": 2}


def measure(command: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, check=True)
    return dict(zip(_MOST, map(float, done.stdout.split()), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the interpreter of the watched program")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(
        "| Parent holds | Child | Alone | Under `memwatch run` | Ratio | At most |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for mebibytes in (0, 16):
        alone = [options.python, "-c", _PROGRAM, str(mebibytes)]
        rounds = [(measure(alone), measure([*COMMAND, "run", "--", *alone])) for _ in range(options.rounds)]
        for name, most in _MOST.items():
            before, after = (1e3 * min(each[side][name] for each in rounds) for side in (0, 1))
            figures = f"{before:.2f} ms | {after:.2f} ms | {after / before:.2f}"
            print(f"| {mebibytes} MiB | {name} | {figures} | {most} |")


if __name__ == "__main__":
    main()
