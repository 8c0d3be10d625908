"""Runs the faults of `tests/leaks/planted.py` in other processes, and checks what is said of them."""

import glob
import json
import os
import secrets
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.leaks import planted
from tests.support.programs import plant, python

FOLDER = Path(planted.__file__).parent
_HUNT = """
    import dataclasses, json, os, sys, planted
    from memwatch import Recorder
    from memwatch.leakcheck.check import LeakCheck
    from memwatch.leakcheck.deadline import Deadline
    from memwatch.leakcheck.driver import RequestKind
    from memwatch.leakcheck.machine import machine
    from memwatch.leakcheck.processes import this_process
    from memwatch.leakcheck.rules import CheckRules
    from memwatch.leakcheck.verdict import verdict_of

    def kind(name):
        def send(count):
            for _ in range(count):
                getattr(planted, name)()
        return RequestKind(name, send)

    with Recorder(None) as recorder:
        rules = CheckRules(int(sys.argv[1]), settle_seconds=float(os.environ.get("PLANTED_SETTLE", 0.2)))
        hunt = LeakCheck([this_process(recorder), machine()], lambda: None, rules, Deadline(200))
        hunt.run([kind(name) for name in sys.argv[2:]])
    print(json.dumps(dataclasses.asdict(verdict_of(hunt))))
"""
# In the front end a fault follows a word in the request's body, and in a worker a phase of its steps.
_IN_THE_SERVER = """
    import planted
    if "serve" in sys.orig_argv:
        from starlette.requests import Request
        stream = Request.stream
        async def streaming(self):
            async for chunk in stream(self):
                for word, name in {frontend!r}.items():
                    if word.encode() in chunk:
                        getattr(planted, name)()
                yield chunk
        Request.stream = streaming
    elif "--rank={rank}" in sys.orig_argv:
        from memwatch_runtime.worker.executor import Executor
        execute = Executor.execute
        def executing(self, plan, *rest):
            begun = {{"prompt": sum(piece.samples and len(piece.tokens) > 1 for piece in plan.requests)}}
            begun["image"] = bool(plan.encode and plan.encode.first == 0)
            for what, name in {worker!r}.items():
                for _ in range(begun[what]):
                    getattr(planted, name)()
            return execute(self, plan, *rest)
        Executor.execute = executing
"""


@contextmanager
def environment(**more):
    """In which `planted` can be imported. Removes the segments that it leaves."""
    tag = secrets.token_hex(4)
    path = os.pathsep.join(filter(None, [more.pop("PYTHONPATH", os.environ.get("PYTHONPATH")), str(FOLDER)]))
    try:
        yield {"PYTHONPATH": path, "PLANTED_TAG": tag, **more}
    finally:
        for segment in glob.glob(f"/dev/shm/planted-{tag}-*"):
            os.unlink(segment)


def hunt(patterns, horizon, **variables):
    """Each pattern is a kind of request, in a process of their own."""
    with environment(**variables) as env:
        return json.loads(python(_HUNT, horizon, *(x.__name__ for x in patterns), env=env).stdout)


def in_the_server(folder, frontend, worker, rank=0, **variables):
    names = {"frontend": frontend, "worker": worker}
    source = _IN_THE_SERVER.format(
        rank=rank,
        **{side: {when: x.__name__ for when, x in faults.items()} for side, faults in names.items()},
    )
    return environment(**plant(folder, source, "everywhere"), **variables)


def assert_named(finding, fault):
    size, holder, reason = planted.FAULTS[fault]
    assert (finding["kind"], finding["held_by"]) == ("leak", holder), finding
    assert finding["site"] == planted.site(fault)
    assert finding["details"]["per_request"] == pytest.approx(size or 1, rel=0.2)
    assert finding["bytes_per_request"] == (size and round(finding["details"]["per_request"]))
    if reason:
        assert reason in " ".join(finding["details"]["reasons"])
    assert (holder is None) == ("is known, since" in finding["message"])
