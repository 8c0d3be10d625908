"""Counts false alarms on a healthy FastAPI server: `python -m tests.leaks.healthy_fastapi [CHECKS]`.

It runs that many whole checks at each speed, half with a `def` route and half with an `async def` one.
Several run at once, so that each has busy neighbours.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.other_servers import free_port
from tests.support.planting import FOLDER
from tests.support.programs import memwatch

SECONDS_A_TOKEN, AT_ONCE = (0.001, 0.02, 0.05), 6


def row(style, pause):
    port, began = free_port(), time.monotonic()
    server = sys.executable, FOLDER / "fastapi_server.py", port, style, pause
    with tempfile.TemporaryDirectory() as folder:
        done = memwatch(
            "check", f"--url=127.0.0.1:{port}", "--format=json", "--", *server, cwd=folder, timeout=2000
        )
    verdict = json.loads(done.stdout)
    notes = [*verdict["doubts"], *(finding["message"] for finding in verdict["findings"])]
    cells = (
        pause,
        style,
        verdict["verdict"],
        verdict["smallest_leak_bytes"],
        round(time.monotonic() - began),
        notes,
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    print("| seconds a token | route | verdict | smallest leak | seconds | notes |")
    checks = int(sys.argv[1]) if sys.argv[1:] else 20
    cases = [(("def", "async")[number % 2], pause) for number in range(checks) for pause in SECONDS_A_TOKEN]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(lambda case: row(*case), cases))
