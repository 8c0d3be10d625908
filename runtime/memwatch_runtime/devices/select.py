"""Opens the device that the settings ask for."""

import torch

from memwatch import Recorder
from memwatch.errors import MemwatchError
from memwatch_runtime.devices.base import Device
from memwatch_runtime.devices.cpu import CpuDevice
from memwatch_runtime.devices.cuda import CudaDevice
from memwatch_runtime.settings import EngineSettings


def open_device(
    settings: EngineSettings, recorder: Recorder, local_rank: int = 0, local_ranks: int = 1
) -> Device:
    """Returns the device of the rank that is number `local_rank` among this machine's `local_ranks`."""
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return CpuDevice(local_ranks)
    if not torch.cuda.is_available():
        reason = "sees no GPU" if torch.version.cuda else "is a CPU build"
        raise MemwatchError(f"--device cuda: torch {torch.__version__} {reason}")
    ranks_on_device = local_ranks if settings.gpu_id_step == 0 else 1
    index = settings.base_gpu_id + local_rank * settings.gpu_id_step
    return CudaDevice(index, ranks_on_device, local_ranks, recorder)
