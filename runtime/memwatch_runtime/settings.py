"""What `memwatch serve` was asked to do."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

DeviceName = Literal["auto", "cpu", "cuda"]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
BackendName = Literal["auto", "flashinfer", "triton", "cpu", "torch"]
LoadFormat = Literal["auto", "safetensors", "dummy"]
Watch = Literal["off", "counters"]


class EngineSettings(Struct, frozen=True):
    """All that a worker is told. It is recorded, so it holds no secret. None leaves it to the device."""

    device: DeviceName = "auto"
    base_gpu_id: int = 0
    dtype: DtypeName = "auto"
    load_format: LoadFormat = "auto"
    attention_backend: BackendName = "auto"
    context_length: int | None = None
    max_running_requests: int | None = None
    max_total_tokens: int | None = None
    chunked_prefill_size: int | None = None
    disable_cuda_graph: bool = False


class ServerSettings(Struct, frozen=True):
    model: str = DEFAULT_MODEL
    host: str = "127.0.0.1"
    port: int = 30000
    served_model_name: str | None = None
    chat_template: Path | None = None
    api_key: str | None = None
    max_queued_requests: int = 1024
    watch: Watch = "counters"
    run_dir: Path | None = None
    engine: EngineSettings = EngineSettings()
