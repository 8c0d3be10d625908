"""A rank's vision encoder, with the buffer that brings it pixels and the cache of its embeddings."""

import math

import torch
from torch import Tensor, nn

from memwatch import Recorder
from memwatch_kernels.pages import NULL_PAGE, pages_for
from memwatch_models.sharding import Exchange
from memwatch_models.vision.base import Bounds, VisionFamily
from memwatch_models.vision.tower import shallow
from memwatch_runtime.budget.shapes import BROADCAST_BYTES
from memwatch_runtime.devices.base import Device
from memwatch_runtime.ipc.messages import EncoderStep, ImageRef
from memwatch_runtime.worker.activity import Activity
from memwatch_runtime.worker.model_runner import ModelRunner
from memwatch_runtime.worker.tp_group import TPGroup


class VisionEncoder:
    """Encodes images. Every rank does the same work, so the leader's `EncoderCacheManager` serves all."""

    def __init__(
        self,
        family: VisionFamily,
        bounds: Bounds,
        tower: nn.Module,
        dtype: torch.dtype,
        runner: ModelRunner,
        device: Device,
        group: TPGroup,
        recorder: Recorder,
        activity: Activity,
    ) -> None:
        """`bounds` are those of the image that is tried at start."""
        self._family, self._tower, self._dtype, self._runner = family, tower, dtype, runner
        self._device, self._group = device.torch_device, group
        self._buffer = group.staging = device.staging_buffer(BROADCAST_BYTES)
        count = min(bounds.tiles, device.defaults.image_tiles)
        shape, slots = (count * bounds.shape[0], *bounds.shape[1:]), [0] * (count * bounds.tokens)
        #: The most that one step can encode, within `bounds`.
        self.largest = EncoderStep(
            ImageRef(b"", slots, shape, count, bounds.grid),
            0,
            count,
            [NULL_PAGE] * pages_for(len(slots)) * runner.cross,
        )
        self.embeddings: dict[bytes, Tensor] = {}
        #: On the leader, the pixels of the images that are being encoded.
        self._pixels: dict[bytes, Tensor] = {}
        recorder.own("vision/cache", lambda: self.embeddings, device=str(self._device))
        recorder.own("multimodal/pixels", lambda: self._pixels)
        recorder.own("multimodal/broadcast", self._buffer)
        for module in tower.modules():
            module.register_forward_hook(lambda *_: activity.moved())

    def receive(self, key: bytes, data: bytes) -> None:
        self._pixels[key] = torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def forget(self, keys: list[bytes]) -> None:
        for key in keys:
            self.embeddings.pop(key, None)
            self._pixels.pop(key, None)

    def encode(self, work: EncoderStep) -> None:
        image = work.image
        encoded = self._family.encode(self._tower, self._upload(work), image.grid, self._dtype)
        if work.pages:
            self._runner.store_image(encoded, work.pages)
            return
        rows = len(image.slots) // image.tiles
        if work.first == 0:  # A tensor of its own: a view would pin whatever the tower made it from.
            self.embeddings[image.key] = encoded.new_zeros(len(image.slots), encoded.shape[1])
        self.embeddings[image.key][work.first * rows : (work.first + work.count) * rows] = encoded

    def encoded(self, work: EncoderStep) -> None:
        """Every rank has done it, so the pixels of a finished image will not be needed again."""
        if work.first + work.count == work.image.tiles:
            self._pixels.pop(work.image.key, None)

    def exchanges(self, work: EncoderStep) -> list[Exchange]:
        """The collectives of `encode`, in order."""
        size = math.prod(work.image.shape) // work.image.tiles * work.count
        return [
            Exchange("share", min(BROADCAST_BYTES, left), torch.uint8)
            for left in range(size, 0, -BROADCAST_BYTES)
        ]

    def encode_largest(self) -> None:
        self._pixels[b""] = torch.full((math.prod(self.largest.image.shape),), 128, dtype=torch.uint8)
        with shallow(self._tower):
            self.encode(self.largest)
        self.forget([b""])

    def _upload(self, work: EncoderStep) -> Tensor:
        """The pixels go from host to host through the buffer, and each rank copies them to its own device."""
        image = work.image
        piece_bytes = math.prod(image.shape) // image.tiles
        pixels = torch.empty(work.count * piece_bytes, dtype=torch.uint8, device=self._device)
        start = work.first * piece_bytes
        for target in pixels.split(len(self._buffer)):
            staged = self._buffer[: len(target)]
            if self._group.rank == 0:
                staged.copy_(self._pixels[image.key][start : start + len(target)])
            self._group.share(staged)
            target.copy_(staged)
            start += len(target)
        return pixels.view(-1, *image.shape[1:])
