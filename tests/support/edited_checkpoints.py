"""Copies of a checkpoint with some weights changed, for the tests of pausing and updating."""

import shutil

from safetensors.torch import load_file, save_file


def edited_copy(folder, target, edit):
    """Copies the checkpoint to `target`, after `edit` has changed its dictionary of weights in place."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target
