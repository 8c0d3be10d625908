"""Compares the Triton operations, run by Triton's interpreter, with the PyTorch reference."""

import pytest
import torch

from tests.support.ops import assert_triton_ops_match


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])
def test_interpreted_operations(interpreted_triton, dtype, tolerance):
    assert_triton_ops_match(dtype, "cpu", tolerance)
