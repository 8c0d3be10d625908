"""The `memwatch` marker and the `memory_guard` fixture. Nothing else is imported until a test uses one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from memwatch.leakcheck.guard import Guard


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "memwatch(leaks=True, peak=None, devices=None, horizon=2000): repeat the test and fail if it leaks; "
        "fail if its memory rises by more than `peak`, or it makes a tensor on none of `devices`",
    )


@pytest.fixture
def memory_guard() -> Guard:
    """Memory checks for a test: `no_leak(body)`, and the `with` blocks `peak(size)` and `devices(*names)`."""
    from memwatch.leakcheck.guard import Guard

    return Guard(partial(pytest.fail, pytrace=False))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Runs a test that has the `memwatch` marker under the checks that the marker asks for."""
    marker = item.get_closest_marker("memwatch")
    if marker is None or not isinstance(item, pytest.Function):
        return (yield)
    test = item.obj
    if inspect.iscoroutinefunction(test):
        pytest.fail("the memwatch marker cannot repeat an async test; use memory_guard", pytrace=False)

    @wraps(test)
    def guarded(*arguments: Any, **fixtures: Any) -> None:
        _run(partial(test, *arguments, **fixtures), *marker.args, **marker.kwargs)

    item.obj = guarded
    try:
        return (yield)
    finally:
        item.obj = test


def _run(
    test: Callable[[], object],
    *,
    leaks: bool = True,
    peak: int | str | None = None,
    devices: Sequence[str] | str | None = None,
    **no_leak_options: Any,
) -> None:
    from memwatch.leakcheck.guard import Guard

    if unknown := no_leak_options.keys() - inspect.signature(Guard.no_leak).parameters.keys():
        pytest.fail(f"the memwatch marker has no option {min(unknown)!r}", pytrace=False)
    guard = Guard(partial(pytest.fail, pytrace=False))
    with ExitStack() as stack:
        if devices is not None:
            stack.enter_context(guard.devices(*([devices] if isinstance(devices, str) else devices)))
        if peak is not None:
            stack.enter_context(guard.peak(peak))
        test()
    if leaks:
        guard.no_leak(test, **no_leak_options)
