"""One rank's part in a pause, a resume or an update of the weights.

The front end takes all the ranks through the same stages. `check` changes nothing. After `apply`
comes `commit` if every rank succeeded, and otherwise `undo`.
"""

import os
from pathlib import Path

from memwatch import Ledger, MemwatchError, Recorder
from memwatch.analysis.oom import is_refused_allocation
from memwatch.ledger import LIBRARIES, UNATTRIBUTED
from memwatch.probes.machine import Machine
from memwatch.recording.records import Finding
from memwatch.units import MIB, format_bytes
from memwatch_models.hub import fingerprint
from memwatch_runtime.devices.base import REGIONS, Device
from memwatch_runtime.ipc.messages import (
    Control,
    ControlResult,
    Flush,
    Pause,
    PauseReport,
    Resume,
    Tag,
    Update,
)
from memwatch_runtime.worker.weights import Weights

# A pause has fallen short if it missed by more than both of these.
_SHORT_BYTES, _SHORT_SHARE = 2 * MIB, 0.02
# Asked for beyond what a resume maps: a neighbour may grow meanwhile, and on CUDA running out is fatal.
_RESUME_MARGIN = 64 * MIB


class ControlHandler:
    def __init__(self, rank: int, weights: Weights, device: Device, recorder: Recorder) -> None:
        self._rank, self._weights, self._device, self._recorder = rank, weights, device, recorder
        self._paused: set[Tag] = set()
        #: What the operation in progress has resumed, and whether it has written to the weights.
        self._woken: list[Tag] = []
        self._overwritten = False
        #: Whether the pause in progress copies the weights to the host.
        self._backs_up = False
        recorder.own("backup", lambda: weights.backup)

    def carry_out(self, control: Control) -> ControlResult:
        try:
            match control:
                case Flush():
                    self._recorder.event("flush")
                case Pause():
                    return ControlResult(control.call, freed=self._pause(control))
                case Resume():
                    self._resume(control)
                case Update():
                    return ControlResult(control.call, fingerprint=self._update(control))
        except Exception as error:
            if not isinstance(error, MemwatchError | OSError) and not is_refused_allocation(error):
                raise
            return ControlResult(control.call, str(error) or type(error).__name__)
        return ControlResult(control.call)

    def _pause(self, order: Pause) -> PauseReport | None:
        device, tags = self._device, [tag for tag in order.tags if tag not in self._paused]
        if order.stage == "check":
            if tags and device.cannot_pause is not None:
                raise MemwatchError(device.cannot_pause)
            self._backs_up = order.backup and "weights" in tags and self._has_room_for_backup()
            if "weights" in tags and not self._backs_up:
                self._weights.check_spare_copy()
            return None
        if self._backs_up:
            self._weights.back_up()
        device.settle()  # First, or the allocator's cache would pass for what the pause freed.
        before = self._ledger()
        for tag in tags:
            self._release(tag)
        after, regions = self._ledger(), tuple(f"{region}/" for tag in tags for region in REGIONS[tag])
        released = [owner for owner in before.owners if f"{owner}/".startswith(regions)]
        # Of graphs and workspaces only the tensors and pools go, and not what the driver keeps for them.
        expected = min(sum(before.owners[owner] for owner in released), sum(map(device.tagged_bytes, tags)))
        seen = _fall(before, after)
        remaining = {owner: size for owner, size in after.owners.items() if size}
        if after.unattributed_bytes is not None:
            remaining[UNATTRIBUTED] = after.unattributed_bytes
        freed = PauseReport(self._rank, after.device, expected, seen, after.total_bytes, remaining)
        if tags:
            self._recorder.event("pause", ", ".join(tags), nbytes=seen)
        if seen is not None and expected - seen > max(_SHORT_BYTES, _SHORT_SHARE * expected):
            self._report_shortfall(
                freed, expected - seen, max(released, key=lambda x: after.owners.get(x, 0))
            )
        return freed

    def _resume(self, order: Resume) -> None:
        tags = [tag for tag in order.tags if tag in self._paused]
        if order.stage == "check":
            self._check_room(tags)
        elif order.stage == "apply":
            self._wake(tags)
            if "weights" in tags:
                self._weights.restore()
        elif order.stage == "commit":
            self._recorder.event("resume", ", ".join(self._woken))
            self._finish()
        else:
            self._undo()

    def _update(self, order: Update) -> str | None:
        folder = None if order.folder is None else Path(order.folder)
        asleep: list[Tag] = ["weights"] if "weights" in self._paused else []
        if order.stage == "check":
            self._check_room(asleep)
            self._weights.check_update(folder)
            return None if folder is None else fingerprint(folder, weights=True)
        if order.stage == "apply":
            self._wake(asleep)
            self._overwritten = True
            self._weights.overwrite(folder)
        elif order.stage == "commit":
            self._weights.accept()
            self._recorder.event("update")
            self._finish()
        else:
            self._undo()
        return None

    def _wake(self, tags: list[Tag]) -> None:
        self._check_room(tags, sharers=1)  # Again, at the last moment.
        for tag in tags:
            self._device.restore(tag)
            self._paused.remove(tag)
            self._woken.append(tag)

    def _release(self, tag: Tag) -> None:
        self._device.release(tag)
        self._paused.add(tag)

    def _finish(self) -> None:
        if "weights" not in self._paused:
            self._weights.drop_backup()
        self._woken, self._overwritten = [], False
        self._device.settle()

    def _undo(self) -> None:
        self._weights.abandon()
        for tag in self._woken:
            self._release(tag)
        try:
            if self._overwritten and "weights" not in self._paused:
                self._weights.restore()
        finally:
            self._finish()

    def _check_room(self, tags: list[Tag], sharers: int | None = None) -> None:
        # On the CPU only the weights are written at once. Other pages come back as they are used.
        mapped = [tag for tag in tags if tag == "weights" or not self._device.defaults.is_host]
        need = (
            sum(map(self._device.tagged_bytes, mapped)) * (sharers or self._device.sharers) + _RESUME_MARGIN
        )
        if tags and (free := self._device.available()).size < need:
            raise MemwatchError(
                f"{format_bytes(need - free.size)} is missing: {' and '.join(tags)} need "
                f"{format_bytes(need)}, and "
                f"{free.source} is {format_bytes(free.size)}. Another process has taken the rest"
            )

    def _has_room_for_backup(self) -> bool:
        """On the CPU a backup would be the very memory that is to be freed."""
        wanted = self._weights.size * self._device.host_sharers
        return not self._device.defaults.is_host and wanted < Machine().available().size // 2

    def _ledger(self) -> Ledger:
        return self._recorder.ledger(str(self._device.torch_device))

    def _report_shortfall(self, freed: PauseReport, missing: int, owner: str) -> None:
        message = (
            f"Worker rank {self._rank} (pid {os.getpid()}) should have freed "
            f"{format_bytes(freed.expected_bytes)} "
            f"on {freed.device} by pausing, but freed {format_bytes(freed.freed_bytes)}."
        )
        remedy = (
            "See what remains, by owner. Memory that is locked, or mapped elsewhere too, cannot be freed."
        )
        self._recorder.report(
            Finding(
                "pause_shortfall",
                os.getpid(),
                self._rank,
                message,
                remedy,
                freed.device,
                owner if freed.remaining.get(owner) else UNATTRIBUTED,
                missing,
                trigger="pause",
                details={"remaining": freed.remaining},
            )
        )


def _fall(before: Ledger, after: Ledger) -> int | None:
    """Of the total, apart from mapped files, whose pages the kernel brings in and drops at any moment."""
    if before.total_bytes is None or after.total_bytes is None:
        return None
    files = before.owners.get(LIBRARIES, 0) - after.owners.get(LIBRARIES, 0)
    return before.total_bytes - after.total_bytes - files
