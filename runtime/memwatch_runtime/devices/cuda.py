"""An NVIDIA GPU as a device. Every call names its index: the current device is per thread."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from memwatch import Recorder
from memwatch.errors import MemwatchError
from memwatch_kernels.attention.base import Attention, AttentionShape
from memwatch_kernels.ops import Ops, TorchOps
from memwatch_runtime.devices.base import Defaults, Dtypes, Region
from memwatch_runtime.settings import BackendName, DtypeName

_FLASHINFER_HEAD_SIZES = (64, 128, 256)


def choose_backend(asked: BackendName, head_size: int, dtype: torch.dtype) -> str:
    """FlashInfer where it is installed and can do the job, and otherwise Triton."""
    obstacle = None
    if find_spec("flashinfer") is None:
        obstacle = "it is not installed; install memwatch's `cuda` extra"
    elif dtype == torch.float32:
        obstacle = "it has no float32 kernels"
    elif head_size not in _FLASHINFER_HEAD_SIZES:
        obstacle = f"it has no kernel for heads of size {head_size}"
    if asked in ("auto", "flashinfer") and obstacle is None:
        return "flashinfer"
    if asked == "flashinfer":
        raise MemwatchError(f"--attention-backend flashinfer: {obstacle}")
    if asked in ("cpu", "torch"):
        raise MemwatchError(f"--attention-backend {asked} is for --device cpu")
    if find_spec("triton") is None:
        raise MemwatchError("attention on a GPU needs Triton or FlashInfer; install memwatch's `cuda` extra")
    return "triton"


class CudaDevice:
    def __init__(self, index: int, sharers: int, recorder: Recorder) -> None:
        """`sharers` ranks use this GPU. NCCL allows only one, and gloo's collectives cannot be captured."""
        if index >= torch.cuda.device_count():
            raise MemwatchError(
                f"a rank needs GPU {index}, but only {torch.cuda.device_count()} are visible; "
                "see --tp-size, --dp-size, --base-gpu-id and CUDA_VISIBLE_DEVICES"
            )
        self._sharers = sharers
        self.collectives = "nccl" if sharers == 1 else "gloo"
        self.defaults = Defaults(
            max_running_requests=256,
            chunked_prefill_size=4096,
            kv_share=0.7,
            kv_bytes=None,
            graphs=sharers == 1,
            image_pieces=8,
        )
        self.torch_device = torch.device("cuda", index)
        recorder.watch_cuda(index)  # Which also makes it this thread's device.
        torch.backends.cudnn.allow_tf32 = False  # Or a float32 tower's convolutions would keep only 10 bits.
        self._properties = torch.cuda.get_device_properties(index)
        self.description = f"cuda:{index}, {self._properties.name}"
        self.ops: Ops = TorchOps()
        self._regions: defaultdict[Region, list[Tensor]] = defaultdict(list)
        self._graph_pool = torch.cuda.graph_pool_handle()
        # One stream for all captures, because cuBLAS keeps a workspace for each stream that it sees.
        self._capture_stream = torch.cuda.Stream(self.torch_device)

    def dtypes(self, asked: DtypeName, stored: str) -> Dtypes:
        name = asked if asked != "auto" else stored if stored in ("bfloat16", "float16") else "bfloat16"
        if name == "bfloat16" and self._properties.major < 8:
            raise MemwatchError(f"{self._properties.name} has no bfloat16 arithmetic; pass --dtype float16")
        dtype = getattr(torch, name)
        return Dtypes(weights=dtype, compute=dtype, kv=dtype)

    def allocate(self, region: Region, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self._regions[region].append(torch.zeros(shape, dtype=dtype, device=self.torch_device))
        return self._regions[region][-1]

    def staging_buffer(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def tensors(self, region: Region) -> list[Tensor]:
        return self._regions[region]

    def available_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.torch_device)[0] // self._sharers

    def attention(
        self, asked: BackendName, shapes: Sequence[AttentionShape], dtypes: Dtypes, max_batch: int
    ) -> tuple[str, list[Attention]]:
        if choose_backend(asked, shapes[0].head_size, dtypes.compute) == "triton":
            from memwatch_kernels.attention.triton import TritonAttention

            return "triton", [TritonAttention(shape) for shape in shapes]
        from memwatch_kernels.attention.flashinfer import FlashInferAttention, workspace_bytes

        size = max(
            workspace_bytes(shape, self._properties.multi_processor_count, max_batch) for shape in shapes
        )
        workspace = self.allocate("workspace", (size,), torch.uint8)
        return "flashinfer", [FlashInferAttention(shape, dtypes.compute, workspace) for shape in shapes]

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        # A first run compiles kernels and creates workspaces, neither of which may happen in a capture.
        self._capture_stream.wait_stream(torch.cuda.current_stream(self.torch_device))
        with torch.cuda.stream(self._capture_stream):
            step()
        torch.cuda.synchronize(self.torch_device)
        graph = torch.cuda.CUDAGraph()
        # "thread_local": the recorder's thread goes on reading the allocator meanwhile.
        with torch.cuda.graph(
            graph, self._graph_pool, self._capture_stream, capture_error_mode="thread_local"
        ):
            step()
        return graph.replay

    def settle(self) -> None:
        torch.cuda.synchronize(self.torch_device)
        torch.cuda.empty_cache()
