from tests.abuse.soak import soak


def test_a_short_soak(vision_checkpoint):
    outcomes, _, _ = soak(vision_checkpoint(), 400)
    assert {"pause", "image", "slow reader", "hang-up", "rejected"} <= outcomes.keys()
    assert outcomes["refused while paused"] < 200
