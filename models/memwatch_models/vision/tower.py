"""Loads a tower of PyTorch modules into the runtime's memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from memwatch_kernels.ops import Ops
from memwatch_models.loader import Loader
from memwatch_models.weights import Part


class _Linear(nn.Module):
    """On our own operations, so that on the CPU a tower's weights stay as narrow as they are stored."""

    def __init__(self, ops: Ops, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._ops, self.weight, self.bias = ops, weight, bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return self._ops.linear(rows, self.weight, self.bias).view(*x.shape[:-1], -1)


class _Skip(nn.Module):
    def forward(self, *given: Any, **named: Any) -> Tensor:
        hidden: Tensor = [*given, *named.values()][0]
        return hidden.clone()  # Some towers keep every block's output.


@contextmanager
def shallow(tower: nn.Module) -> Iterator[None]:
    """Meanwhile only the first and last blocks run, which reach the peak of them all."""
    stacks = [(stack, list(stack)) for stack in tower.modules() if isinstance(stack, nn.ModuleList)]
    for stack, blocks in stacks:
        for index in range(1, len(blocks) - 1):
            stack[index] = _Skip()
    try:
        yield
    finally:
        for stack, blocks in stacks:
            for index, block in enumerate(blocks):
                stack[index] = block


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return nn.Parameter(parameter.to("meta"), requires_grad=False)


def load_tower(build: Callable[[], nn.Module], ops: Ops, load: Loader, dtype: torch.dtype) -> nn.Module:
    # Parameters are never allocated or initialised. Buffers are, since no checkpoint has them.
    with nn.modules.module.register_module_parameter_registration_hook(_without_memory):
        tower = build().eval()
    for path, module in list(tower.named_modules()):
        parts = {
            n: Part(f"{path}.{n}".lstrip("."), tuple(p.shape))
            for n, p in module.named_parameters(recurse=False)
        }
        if isinstance(module, nn.Linear):
            bias = load(parts["bias"]) if "bias" in parts else None
            tower.set_submodule(path, _Linear(ops, load(parts["weight"]), bias))
            continue
        for name, part in parts.items():
            setattr(module, name, nn.Parameter(load(part, dtype=dtype), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, load.constant(buffer))
    return tower
