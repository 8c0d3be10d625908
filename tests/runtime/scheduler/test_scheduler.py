"""Scheduler, pages and prefix cache together, against a model made of integers."""

import random
from collections import Counter, defaultdict

import pytest

from memwatch_kernels.pages import NULL_PAGE, PAGE_TOKENS
from memwatch_runtime.ipc.messages import ImageRef, Prompt, SamplingParams
from memwatch_runtime.scheduler.encoder_cache import EncoderCacheManager
from memwatch_runtime.scheduler.kv.cross import CrossPages
from memwatch_runtime.scheduler.kv.pages import ACTIVE, CACHED, PageError
from memwatch_runtime.scheduler.kv.pool import KvGroup, KvPool
from memwatch_runtime.scheduler.recovery import OomRecovery
from memwatch_runtime.scheduler.scheduler import Scheduler

CACHE_ROWS = 30
#: Three images that look alike to a tokenizer. Two fit in the vision cache.
IMAGE_TOKEN, IMAGE_ROWS, IMAGE_PIECES = 9, 12, 3


def next_token(tokens):
    return hash(tuple(tokens)) % 7


class Simulation:
    """A slot's "KV" is a hash of all the tokens up to it, so a wrong or stale page is always noticed."""

    def __init__(self, pages, windows=(None,), max_running=4, chunk=32, images="plain"):
        self.seen = Counter()
        self.pool = KvPool([KvGroup(pages, 1, window) for window in windows])
        self.cross, self.cross_slots = CrossPages(2) if images == "cross" else None, {}
        self.scheduler = Scheduler(
            self.pool,
            EncoderCacheManager(CACHE_ROWS, 2, self.cross),
            max_running,
            chunk,
            lambda _: self.seen.update(["preemption"]),
        )
        self.limits = max_running, max(chunk, IMAGE_ROWS * (images == "together"))
        self.slots = [{} for _ in windows]
        self.open = {}
        self.scores = defaultdict(list)
        self.recovery, self.has_no_memory, self.given_up = OomRecovery(chunk, 2), lambda plan: False, []
        self.next_id = 0
        #: A rank's view: pieces encoded by image, and the pixels that the front end owes.
        self.encoded, self.owed = {}, []

    def submit(self, prompt, max_tokens=1, images=(), **sampling):
        self.next_id += 1
        self.scheduler.submit(
            self.next_id, Prompt(prompt, list(images)), SamplingParams(max_tokens, **sampling)
        )
        self.open[self.next_id] = self.scheduler.waiting[self.next_id]
        return self.open[self.next_id]

    def abort(self, request):
        stage = (
            "queued"
            if request.id in self.scheduler.waiting
            else "mid-chunk"
            if request.pending > 1
            else "decoding"
        )
        self.seen[f"abort {stage}"] += 1
        assert self.scheduler.abort(self.open.pop(request.id).id)
        assert not self.scheduler.abort(request.id)
        self.pool.audit()

    def step(self, fails=lambda: False):
        searching = self.recovery.is_searching
        plan, wanted = self.scheduler.plan(self.recovery.limits())
        self.pool.audit()
        self._images(plan, wanted, searching)
        if plan.requests and self.has_no_memory(plan):
            self._fail(plan)
            return plan
        self.recovery.passed(plan)
        assert len(plan.requests) <= self.limits[0]
        assert self.scheduler.status().keys() == self.open.keys()
        assert sum(len(piece.tokens) for piece in plan.requests if len(piece.tokens) > 1) <= self.limits[1]
        for write in (True, False):  # As in a layer: all the stores, then all the reads.
            for piece in plan.requests:
                self._touch(piece, write)
        for piece in plan.requests:
            self.scores[piece.request_id] += range(
                piece.start + piece.scored[0], piece.start + piece.scored[1]
            )
            self.open[piece.request_id].scored = len(self.scores[piece.request_id])
        sampling = [piece.request_id for piece in plan.requests if piece.samples]
        sampled = {i: None if fails() else next_token(self.open[i].tokens) for i in sampling}
        for request_id, reason in self.scheduler.commit(plan, sampled).items():
            request = self.open.pop(request_id)
            self.seen.update([reason, "cache hit" if request.cached_tokens else "cache miss"])
            if (after := request.sampling.score_prompt_after) is not None:
                assert self.scores[request_id] == list(range(after, request.prompt_length - 1))
            assert reason != "length" or request.output_length == request.sampling.max_tokens
        self.pool.audit()
        return plan

    def drain(self):
        for _ in range(5000):
            if self.scheduler.idle:
                return
            self.step()
        raise AssertionError("the requests never finished")

    def _fail(self, plan):
        """A step that fails leaves rubbish wherever it was to write."""
        self.seen["out of memory"] += 1
        for piece in plan.requests:
            for slots, table in zip(self.slots, piece.page_tables, strict=True):
                for position in range(piece.start, piece.start + len(piece.tokens)):
                    slots[table[position // PAGE_TOKENS], position % PAGE_TOKENS] = None
        if (guilty := self.recovery.failed(plan)) is not None:
            self.given_up.append(guilty)
            self.abort(self.open[guilty])

    def _images(self, plan, wanted, searching):
        for key in plan.forget:
            self.seen["image forgotten"] += self.encoded.pop(key, None) is not None
        assert all(
            self.encoded[part.key] == IMAGE_PIECES for piece in plan.requests for part in piece.embeddings
        )
        if work := plan.encode:
            assert work.first == self.encoded.get(work.image.key, 0)
            self.encoded[work.image.key] = work.first + work.count
            self.cross_slots |= dict.fromkeys(work.pages, work.image.key)
        assert len(self.encoded) * IMAGE_ROWS <= CACHE_ROWS
        self.owed += wanted
        if not plan.requests and not plan.encode and not searching:
            assert self.owed, "nothing can move, and nothing is on its way"
        if self.owed and (len(plan.requests) < 2 or len(self.owed) > 1):
            self.scheduler.images.arrived(self.owed.pop(0))

    def _touch(self, piece, write):
        tokens, end = self.open[piece.request_id].tokens, piece.start + len(piece.tokens)
        assert piece.tokens == tokens[piece.start : end]
        slots = {
            slot: (image.key, row)
            for image in self.open[piece.request_id].prompt.images
            for row, slot in enumerate(image.slots)
        }
        given = {
            piece.start + at: (x.key, row)
            for x in piece.embeddings
            for row, at in enumerate(x.offsets, x.first)
        }
        assert given == {
            slot: row for slot, row in slots.items() if piece.start <= slot < end and not self.cross
        }
        assert all(x.first + len(x.offsets) == IMAGE_ROWS for x in piece.embeddings if x.together)
        tokens = [slots.get(index, token) for index, token in enumerate(tokens)]
        if self.cross and slots:
            keys = {slot: key for slot, (key, _) in slots.items()}
            tokens[0] = (tokens[0], *keys.values())
            seen = [
                [self.cross_slots[page] for (page,), _ in x.images]
                for x in piece.cross_spans
                for _ in range(x.tokens)
            ]
            latest = (
                [key for slot, key in keys.items() if slot <= at][-1:] for at in range(piece.start, end)
            )
            assert seen == [images or list(keys.values()) for images in latest]
            assert all(self.encoded[key] == IMAGE_PIECES for key in keys.values())
        for group, slots, table in zip(self.pool.groups, self.slots, piece.page_tables, strict=True):
            first = piece.start if write else max(0, piece.start + 1 - (group.window or end))
            for position in range(first, end):
                slot, kv = (
                    (table[position // PAGE_TOKENS], position % PAGE_TOKENS),
                    hash(tuple(tokens[: position + 1])),
                )
                assert slot[0] != NULL_PAGE
                if write:
                    slots[slot] = kv
                assert slots[slot] == kv


def random_run(seed):
    rng = random.Random(seed)
    pages = rng.randint(3, 14)
    windows = rng.choice([(None,), (None,), (rng.randint(1, 50),), (None, rng.randint(1, 50))])
    kind = ("plain", "together", "cross")[seed % 3]
    sim = Simulation(pages, windows, rng.randint(1, 6), rng.choice([1, 7, 16, 40, 500]), kind)
    stems = [rng.choices(range(7), k=pages * PAGE_TOKENS) for _ in range(2)]
    if (
        seed % 2
    ):  # Every fifth request can never be computed, and no step can have more than an image's tokens.
        sim.has_no_memory = lambda plan: (
            plan.token_count > IMAGE_ROWS or any(x.request_id % 5 == 0 for x in plan.requests)
        )
    for _ in range(150):
        roll = rng.random()
        if roll < 0.15 and len(sim.open) < 8:
            length = rng.randint(2, pages * PAGE_TOKENS)
            prompt_length = rng.randint(max(1, length - 60), length - 1)
            prompt = (rng.choice(stems)[: rng.randint(0, length)] + rng.choices(range(7), k=length))[
                :prompt_length
            ]
            stops = frozenset([3] if rng.random() < 0.2 else [])
            images = []
            for start in (5, 30):
                if start + IMAGE_ROWS <= prompt_length and rng.random() < 0.4:
                    prompt[start : start + IMAGE_ROWS] = [IMAGE_TOKEN] * IMAGE_ROWS
                    slots = list(range(start, start + IMAGE_ROWS))
                    slots, keys = (slots[:1], (5, IMAGE_ROWS)) if kind == "cross" else (slots, None)
                    key = bytes([rng.randrange(3)])
                    images.append(ImageRef(key, slots, (), IMAGE_PIECES, None, keys, kind == "together"))
            after = rng.randrange(prompt_length) if rng.random() < 0.2 else None
            sim.submit(prompt, length - prompt_length, images, stop_token_ids=stops, score_prompt_after=after)
        elif roll < 0.2 and sim.open:
            sim.abort(rng.choice(list(sim.open.values())))
        elif sim.open:
            sim.step(fails=lambda: rng.random() < 0.005)
    sim.drain()
    assert not sim.open
    assert all(allocator.available == pages for allocator in sim.pool.allocators)
    # Once every page has been evicted, nothing is left of the tree.
    sim.pool.open(0, [])
    assert sim.pool.extend(0, pages * PAGE_TOKENS)
    assert not sim.pool._tree.root.children
    assert all(request_id % 5 == 0 for request_id in sim.given_up)
    return sim.seen + Counter(given_up=len(sim.given_up), eviction=sim.pool.evicted_bytes)


@pytest.mark.parametrize("first_seed", range(0, 200, 40))
def test_random_arrivals_aborts_and_preemptions(first_seed):
    seen = sum(map(random_run, range(first_seed, first_seed + 40)), Counter())
    aborts = {"abort queued", "abort mid-chunk", "abort decoding"}
    assert seen.keys() >= aborts | {
        "preemption",
        "eviction",
        "cache hit",
        "stop",
        "length",
        "error",
        "image forgotten",
        "out of memory",
        "given_up",
    }


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    sim = Simulation(pages=7)
    first, second = [1] * 49, [2] * 49
    for prompt in (first, second, first, [3] * 33):
        sim.submit(prompt)
        sim.drain()
    assert [len(sim.pool.match(prompt, 48)) for prompt in (first, second)] == [3, 1]


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    sim = Simulation(pages=64, max_running=8, chunk=500)
    requests = [sim.submit([1] * 160 + [tail] * 5, 3) for tail in range(2, 7)]
    sim.drain()
    assert [request.cached_tokens for request in requests] == [0, 160, 160, 160, 160]


def test_decoding_goes_on_beside_a_long_prefill():
    sim = Simulation(pages=64)
    sim.submit([1], 20)
    sim.step()
    sim.submit([2] * 100)
    assert [[len(piece.tokens) for piece in sim.step().requests] for _ in range(4)] == [[1, 32]] * 3 + [
        [1, 4]
    ]


def test_a_sliding_group_gives_back_the_pages_behind_its_window():
    sim = Simulation(pages=32, windows=(None, 20))
    sim.submit([1] * 200, 50)
    for _ in range(10):
        sim.step()
    full, sliding = (allocator.states for allocator in sim.pool.allocators)
    assert (full.count(ACTIVE), sliding.count(ACTIVE), sliding.count(CACHED)) == (13, 2, 11)


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="64 tokens"):
        Simulation(pages=4).submit([1] * 60, 5)


@pytest.fixture
def decoding():
    sim = Simulation(pages=8)
    request = sim.submit([1] * 20, 30)
    sim.step()
    return sim, request, sim.pool.allocators[0]


def test_a_double_free_raises_at_once(decoding):
    sim, request, allocator = decoding
    page = sim.pool.tables(request.id)[0][1]
    sim.abort(request)
    with pytest.raises(PageError, match=f"double free of page {page} by request 1: it is free"):
        allocator.release(page, request.id)
    with pytest.raises(PageError, match="double free"):
        sim.pool.close(request.id)


def test_a_lost_page_fails_the_very_next_step(decoding):
    sim, request, allocator = decoding
    allocator._free.pop()
    with pytest.raises(PageError, match=r"5 free \+ 0 cached \+ 2 held pages is not 8"):
        sim.scheduler.commit(sim.scheduler.plan()[0], {request.id: 0})


def test_a_page_held_by_no_request_is_named(decoding):
    sim, request, allocator = decoding
    allocator.take(99)
    with pytest.raises(PageError, match=r"held by requests \[99\]"):
        sim.pool.audit()
    sim.scheduler.abort(request.id)
    with pytest.raises(PageError, match="1 pages are held, but nothing is running"):
        sim.pool.check(0)


def test_no_step_is_planned_ahead_past_a_request_that_an_abort_has_unblocked():
    sim = Simulation(6)
    _, large, _ = sim.submit([1] * 20, 50), sim.submit([2] * 90), sim.submit([3])
    sim.step()
    plan, _ = sim.scheduler.plan()
    assert sim.scheduler.plan_ahead(plan) is not None
    sim.abort(large)
    assert sim.scheduler.plan_ahead(plan) is None
