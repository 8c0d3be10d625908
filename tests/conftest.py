import importlib
import os
import sys

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read on import, and transformers may import Triton.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Returns the folder of a tiny random checkpoint, by its name in `VARIANTS`. Do not change it."""
    from tests.support.checkpoints import VARIANTS, write_checkpoint

    root = tmp_path_factory.mktemp("checkpoints")

    def folder(name="llama"):
        if not (root / name).exists():
            write_checkpoint(root / name, **VARIANTS[name])
        return root / name

    return folder


@pytest.fixture
def interpreted_triton():
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("with a GPU, Triton is tested for real by `make gpu-check`")
    from memwatch_kernels.attention.triton import TritonAttention

    return TritonAttention


@pytest.fixture
def flashinfer_standin(monkeypatch):
    """Makes our FlashInfer back end for a shape, over the stand-in."""
    adapter = "memwatch_kernels.attention.flashinfer"
    monkeypatch.setitem(sys.modules, "flashinfer", importlib.import_module("tests.standins.flashinfer"))
    backend = importlib.import_module(adapter).FlashInferAttention
    del sys.modules[adapter]
    return lambda shape: backend(shape, torch.float32, torch.zeros(8, dtype=torch.uint8))
