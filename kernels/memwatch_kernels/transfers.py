"""Small asynchronous copies between the host and a GPU. An ordinary copy would wait for all queued work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Returns `values` as a tensor on `device`, without waiting for the copy."""
    host = torch.as_tensor(values, dtype=dtype)
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


def download(*tensors: Tensor) -> Callable[[], list[Any]]:
    """Starts copying tensors to the host, and returns a function that waits for them and gives them as lists.

    That function does not wait for any work that is queued after this call.
    """
    if not tensors[0].is_cuda:
        return lambda: [tensor.tolist() for tensor in tensors]
    copies, arrived = [tensor.to("cpu", non_blocking=True) for tensor in tensors], torch.cuda.Event()
    arrived.record(torch.cuda.current_stream(tensors[0].device))

    def wait() -> list[Any]:
        arrived.synchronize()
        return [copy.tolist() for copy in copies]

    return wait
