"""Checks patterns of `planted.py` in this process, and prints the verdict as JSON.

`one_process.py HORIZON SETTLE KIND...`, where a kind is the names of its patterns, joined by `+`. The check
waits on `planted.clock`, so its waits take no time and its windows do not depend on the machine's load.
"""

import dataclasses
import json
import math
import os
import sys

import planted

from memwatch import Recorder
from memwatch.leakcheck import machine
from memwatch.leakcheck.check import LeakCheck
from memwatch.leakcheck.deadline import Deadline
from memwatch.leakcheck.driver import RequestKind
from memwatch.leakcheck.processes import this_process
from memwatch.leakcheck.rules import CheckRules
from memwatch.leakcheck.verdict import verdict_of
from memwatch.probes import timers


def kind(name):
    patterns = [getattr(planted, part) for part in name.split("+")]

    def send(count):
        for _ in range(count):
            for pattern in patterns:
                pattern()
        planted.clock.sleep(count / 1000)

    return RequestKind(name, send)


timers.time = planted.clock
machine.SEGMENT_NAMES = f"{os.path.basename(planted.SEGMENTS)}-*"
rules = CheckRules(int(sys.argv[1]), float(sys.argv[2]))
with Recorder(None) as recorder:
    processes = [this_process(recorder), machine.machine()]
    check = LeakCheck(processes, lambda: None, rules, Deadline(math.inf, planted.clock))
    check.run([kind(name) for name in sys.argv[3:]])
print(json.dumps(dataclasses.asdict(verdict_of(check))))
