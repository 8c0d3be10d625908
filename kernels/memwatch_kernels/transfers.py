"""Small copies between the host and a GPU that leave the host free. A plain one waits for all queued work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    host = torch.as_tensor(values, dtype=dtype)
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


def download(*tensors: Tensor) -> Callable[[], list[Any]]:
    """Returns a function that gives them as lists. It waits for no work that was queued after this call."""
    if not tensors[0].is_cuda:
        return lambda: [tensor.tolist() for tensor in tensors]
    copies, arrived = [tensor.to("cpu", non_blocking=True) for tensor in tensors], torch.cuda.Event()
    arrived.record(torch.cuda.current_stream(tensors[0].device))

    def wait() -> list[Any]:
        arrived.synchronize()
        return [copy.tolist() for copy in copies]

    return wait
