"""A worker's engine, run in the test's own process."""

import random
from contextlib import contextmanager

import torch

from memwatch import Recorder
from memwatch_models.families import read_config
from memwatch_runtime.devices import open_device
from memwatch_runtime.messages import Load, Prompt, Sampling, Submit
from memwatch_runtime.settings import EngineSettings, Topology
from memwatch_runtime.worker.activity import Activity
from memwatch_runtime.worker.engine import Leader
from memwatch_runtime.worker.group import Group
from memwatch_runtime.worker.startup import Startup
from tests.support.checkpoints import VOCAB, reference_logits


@contextmanager
def engine_for(folder, prepare=lambda device: None, **settings):
    settings = EngineSettings(**{"device": "cpu", "dtype": "float32", "max_total_tokens": 1024} | settings)
    with Recorder(None) as recorder, torch.inference_mode():
        device = open_device(settings, recorder)
        prepare(device)
        load, activity, sent = Load(read_config(folder), settings, Topology()), Activity(), []
        group = Group(0, 1, activity)
        rank = Startup(load, folder, device, group, recorder, activity, lambda progress: None, int).run()
        leader = Leader(rank, group, recorder, activity, sent.append)
        leader.sent = sent
        yield leader, recorder


def generate(engine, prompts, max_tokens, **sampling):
    """Each prompt's tokens, with the pool audited after every step."""
    counts = max_tokens if isinstance(max_tokens, list) else [max_tokens] * len(prompts)
    for index, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
        engine.handle(Submit(index, Prompt(prompt), Sampling(count, **sampling)))
    engine.sent.clear()
    while engine.step():
        engine.scheduler.pool.audit()
    tokens = [token for message in engine.sent for token in message.tokens]
    return [[token for token in tokens if token.request_id == index] for index in range(len(prompts))]


def ids(tokens):
    return [token.token_id for token in tokens]


def random_prompts(*lengths, shared=0, seed=0):
    rng = random.Random(seed)
    prefix = rng.choices(range(2, VOCAB), k=shared)
    return [prefix + rng.choices(range(2, VOCAB), k=length) for length in lengths]


def worst_logprob_error(engine, folder, prompts, max_tokens):
    """Against transformers in float32, over the whole vocabulary at every generated position."""
    worst = 0.0
    for prompt, tokens in zip(prompts, generate(engine, prompts, max_tokens, logprobs=VOCAB), strict=True):
        expected = reference_logits(folder, prompt + ids(tokens))[len(prompt) - 1 : -1].log_softmax(1)
        ours = torch.tensor([[logprob for _, logprob in sorted(token.alternatives)] for token in tokens])
        worst = max(worst, float((ours - expected).abs().nan_to_num(1e9).max()))
    return worst
