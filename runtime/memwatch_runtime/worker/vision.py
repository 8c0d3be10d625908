"""A rank's vision encoder, with the buffer that brings it pixels and the cache of its embeddings."""

import math

import torch
from torch import Tensor, nn

from memwatch import Recorder
from memwatch_kernels.pages import NULL_PAGE, pages_for
from memwatch_models.sharding import Collective
from memwatch_models.vision.base import EncoderBounds, VisionFamily
from memwatch_models.vision.tower import first_and_last_blocks
from memwatch_runtime.budget.shapes import BROADCAST_BYTES
from memwatch_runtime.devices.base import Device
from memwatch_runtime.ipc.messages import EncoderStep, ImageRef
from memwatch_runtime.worker.activity import Activity
from memwatch_runtime.worker.model_runner import ModelRunner
from memwatch_runtime.worker.tp_group import TPGroup


class VisionEncoder:
    """Encodes images, and holds the vision cache's tensors.

    Every rank encodes the same tiles, so the leader's `EncoderCacheManager` decides for all of them. `bounds`
    describes the image that the profile run encodes.
    """

    def __init__(
        self,
        family: VisionFamily,
        bounds: EncoderBounds,
        tower: nn.Module,
        dtype: torch.dtype,
        runner: ModelRunner,
        device: Device,
        group: TPGroup,
        recorder: Recorder,
        activity: Activity,
    ) -> None:
        self._family, self._tower, self._dtype, self._runner = family, tower, dtype, runner
        self._device, self._group = device.torch_device, group
        #: Host bytes through which pixels pass from the leader to every rank's device.
        self.staging_buffer = device.staging_buffer(BROADCAST_BYTES)
        count = min(bounds.tiles, device.defaults.image_tiles)
        shape, slots = (count * bounds.shape[0], *bounds.shape[1:]), [0] * (count * bounds.tokens)
        pages = [NULL_PAGE] * pages_for(len(slots)) if runner.cross else []
        #: The largest encode that one step can have, within `bounds`.
        self.largest = EncoderStep(ImageRef(b"", slots, shape, count, bounds.grid), 0, count, pages)
        #: The vision cache: each image's embeddings, by the image's key.
        self.embeddings: dict[bytes, Tensor] = {}
        #: On the leader, the pixels of the images that are being encoded.
        self._pixels: dict[bytes, Tensor] = {}
        recorder.own("vision/cache", lambda: self.embeddings, device=str(self._device))
        recorder.own("multimodal/pixels", lambda: self._pixels)
        recorder.own("multimodal/broadcast", self.staging_buffer)
        for module in tower.modules():
            module.register_forward_hook(lambda *_: activity.mark_progress())

    def receive(self, key: bytes, data: bytes) -> None:
        """Keeps an image's pixels on the leader until they have been encoded."""
        self._pixels[key] = torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def evict(self, keys: list[bytes]) -> None:
        for key in keys:
            self.embeddings.pop(key, None)
            self._pixels.pop(key, None)

    def encode(self, step: EncoderStep) -> None:
        """Encodes the step's tiles into the vision cache, or into its cross-attention pages."""
        image = step.image
        encoded = self._family.encode(self._tower, self._upload(step), image.grid, self._dtype)
        if step.pages:
            self._runner.store_image(encoded, step.pages)
            return
        rows = len(image.slots) // image.tiles
        if step.first == 0:
            # The cache gets its own tensor, since a view would keep the tower's temporaries alive.
            self.embeddings[image.key] = encoded.new_zeros(len(image.slots), encoded.shape[1])
        self.embeddings[image.key][step.first * rows : (step.first + step.count) * rows] = encoded

    def commit(self, step: EncoderStep) -> None:
        """Drops an image's pixels once every rank has encoded its last tile."""
        if step.first + step.count == step.image.tiles:
            self._pixels.pop(step.image.key, None)

    def collectives(self, step: EncoderStep) -> list[Collective]:
        """Returns the collectives that `encode` makes for this step, in order."""
        size = math.prod(step.image.shape) // step.image.tiles * step.count
        return [
            Collective("broadcast", min(BROADCAST_BYTES, left), torch.uint8)
            for left in range(size, 0, -BROADCAST_BYTES)
        ]

    def encode_largest(self) -> None:
        """Encodes a grey image of the largest size for the profile run, on the first and last blocks."""
        self._pixels[b""] = torch.full((math.prod(self.largest.image.shape),), 128, dtype=torch.uint8)
        with first_and_last_blocks(self._tower):
            self.encode(self.largest)
        self.evict([b""])

    def _upload(self, step: EncoderStep) -> Tensor:
        """Returns the step's pixels on this rank's device.

        They are broadcast from host to host through the buffer, and each rank uploads its own copy.
        """
        image = step.image
        tile_bytes = math.prod(image.shape) // image.tiles
        pixels = torch.empty(step.count * tile_bytes, dtype=torch.uint8, device=self._device)
        start = step.first * tile_bytes
        for target in pixels.split(len(self.staging_buffer)):
            staged = self.staging_buffer[: len(target)]
            if self._group.rank == 0:
                staged.copy_(self._pixels[image.key][start : start + len(target)])
            self._group.broadcast(staged)
            target.copy_(staged)
            start += len(target)
        return pixels.view(-1, *image.shape[1:])
