"""The choice of a replica for each request."""

from memwatch_runtime.frontend.router import Router
from memwatch_runtime.ipc.messages import ImageRef, Prompt

LONG, OTHER = Prompt([1] * 160), Prompt([2] * 160)


def test_a_replica_with_the_prefix_is_preferred_until_it_is_much_busier():
    router = Router([1024, 1024])
    assert (router.choose(OTHER, [0, 1]), router.choose(LONG, [1, 0])) == (0, 1)
    assert router.choose(Prompt([1] * 170), [0, 2]) == 1
    assert router.choose(LONG, [0, 3]) == 0


def test_a_short_shared_opening_or_another_image_does_not_count_as_a_cached_prefix():
    def with_image(key):
        return Prompt([1] * 160, [ImageRef(key, [3, 4], (), 1, None)])

    router = Router([1024, 1024])
    assert router.choose(with_image(b"a"), [0, 1]) == router.choose(LONG, [0, 1]) == 0
    assert router.choose(with_image(b"a"), [1, 0]) == 0
    assert router.choose(with_image(b"b"), [1, 0]) == router.choose(Prompt([1] * 32 + [3] * 128), [1, 0]) == 1


def test_it_remembers_no_more_than_the_pool_holds():
    router = Router([160, 160])
    assert router.choose(LONG, [0, 9]) == router.choose(OTHER, [0, 9]) == 0
    assert router.choose(LONG, [1, 0]) == 1
