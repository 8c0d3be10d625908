"""Compares the Triton operations with the PyTorch ones, on sizes that are not a multiple of any tile."""

import torch
from torch.testing import assert_close

from memwatch_kernels.ops import TorchOps


def assert_triton_ops_match(dtype, device, tolerance):
    from memwatch_kernels.triton_ops import TritonOps

    def results(ops, kind):
        torch.manual_seed(0)
        x, add, heads, weight, experts = (
            torch.randn(shape).to(dtype).to(device, kind)
            for shape in ((90, 200), (90, 200), (7, 5, 80), (200,), (4, 70, 200))
        )
        grouped, angles = x.new_zeros(90, 70), torch.randn(7, 40).to(device)
        ops.grouped_linear(x, experts / 16, torch.tensor([0, 3, 3, 80, 90], device=device), grouped)
        ops.rope(heads[:, 1:4], angles.cos(), angles.sin())
        found = [
            grouped,
            heads,
            ops.gate(x),
            ops.gate(x, gelu=True),
            ops.rms_norm(x, weight, 0.1, offset=1.0),
        ]
        return [each.float() for each in (*found, ops.rms_norm(x, weight, 1e-5, add), x)]

    assert_close(
        results(TritonOps(), dtype), results(TorchOps(), torch.float32), atol=tolerance, rtol=tolerance
    )
