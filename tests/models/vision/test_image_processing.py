"""Tests how the vision families resize and tile images."""

import json

import pytest

from memwatch_models.families import read_config
from memwatch_models.vision import vision_family
from tests.support.vision import FAMILIES, noise


def test_a_qwen_image_is_scaled_down_to_what_the_encoder_takes_at_once(vision_checkpoint):
    folder = vision_checkpoint("qwen2_vl")
    families = (vision_family(folder, read_config(folder).vision, tokens) for tokens in (4096, 9))
    assert [family.process(noise(300, 300))[0].grid for family in families] == [(6, 6), (3, 3)]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_shape_of_image_exceeds_the_bounds_that_are_planned_for(vision_checkpoint, family):
    folder = vision_checkpoint(family)
    ours = vision_family(folder, read_config(folder).vision, 4096)
    bounds = ours.bounds()
    for size in [(1, 1), (27, 900), (1400, 29), (139, 139), (69, 330), (700, 500)]:
        layout, pixels = ours.process(noise(*size))
        assert 0 < (layout.keys[1] if layout.keys else layout.slots) <= bounds.tiles * bounds.tokens
        assert len(pixels) <= bounds.tiles * bounds.shape[0]


@pytest.mark.parametrize(
    ("size", "limit", "grid"),
    [((30, 57), 80, (6, 4)), ((1000, 500), 80, (8, 14)), ((9000, 20), 4096, (2, 512))],
)
def test_kimi_scales_to_its_limits_and_pads_with_black(vision_checkpoint, size, limit, grid):
    ours = vision_family(None, read_config(vision_checkpoint("kimi_k25")).vision, limit // 4)
    layout, patches = ours.process(noise(*size).point(lambda _: 200))
    assert (layout.grid, patches[0].min(), patches[-1, :, -1, -1].max()) == (grid, 200, 0)


def test_llava_refuses_a_thin_image_that_it_would_enlarge_enormously(vision_checkpoint):
    folder = vision_checkpoint("llava")
    with pytest.raises(ValueError, match="50,000,000 pixels"):
        vision_family(folder, read_config(folder).vision, 4096).process(noise(1, 60_000))


def test_llava_uses_the_siglip_processor_if_the_checkpoint_names_it(vision_checkpoint, tmp_path):
    config = read_config(vision_checkpoint("llava")).vision
    settings = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert vision_family(tmp_path, config, 4096).process(noise(50, 90))[1].shape == (1, 3, 32, 32)
