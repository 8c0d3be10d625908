"""The environment that a node gives its workers."""

from types import SimpleNamespace

import psutil
import pytest

from memwatch_runtime.cluster.node import _environment

NAMES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_RUNTIME_CONNECT")


@pytest.fixture(autouse=True)
def two_interfaces(monkeypatch):
    found = {"eth10": [SimpleNamespace(address="192.0.2.10")], "eth1": [SimpleNamespace(address="192.0.2.1")]}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    for name in NAMES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(("address", "interface"), [(None, "lo"), ("192.0.2.1", "eth1")])
def test_nccl_gets_exactly_one_interface(address, interface):
    assert [_environment(address)[name] for name in NAMES[:2]] == [interface, f"={interface}"]


def test_nccl_connects_at_start_unless_the_user_says_otherwise(monkeypatch):
    assert _environment(None)["NCCL_RUNTIME_CONNECT"] == "0"
    for name in NAMES:
        monkeypatch.setenv(name, "1")
    assert [_environment("192.0.2.1")[name] for name in NAMES] == ["1"] * 3
