"""A rank's start-up, and what it charges to each owner."""

import json

from memwatch.units import MIB
from tests.support.engines import engine_for


def test_the_profile_run_s_pages_are_not_charged_once_the_pool_has_replaced_them(checkpoint, tmp_path):
    """A page of this model takes 32 MiB. If it stayed charged, unattributed memory would be negative."""
    config = json.loads((checkpoint() / "config.json").read_text())
    config |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256, "num_hidden_layers": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_size": 16, "intermediate_size": 16}))
    sizes = {"max_total_tokens": 32, "max_running_requests": 1}
    with engine_for(tmp_path, load_format="dummy", **sizes) as (_, recorder):
        assert recorder.ledger("cpu").owners.get("workspace", 0) < 8 * MIB
