"""A worker's engine, run in the test's own process."""

import random
from contextlib import contextmanager

import torch

from memwatch import Recorder
from memwatch_models.families import read_config
from memwatch_models.vision import vision_family
from memwatch_runtime.devices.select import open_device
from memwatch_runtime.frontend.images.loader import RequestImage
from memwatch_runtime.frontend.prompts import Prompts
from memwatch_runtime.frontend.text.tokenizer import Tokenizer
from memwatch_runtime.ipc.messages import LoadModel, NeedPixels, Pixels, Prompt, SamplingParams, Submit
from memwatch_runtime.settings import EngineSettings, Topology
from memwatch_runtime.worker.activity import Activity
from memwatch_runtime.worker.engine import Leader
from memwatch_runtime.worker.startup import Startup
from memwatch_runtime.worker.tp_group import TPGroup
from tests.support.checkpoints import VOCAB, reference_logits
from tests.support.vision import marker, noise, reference_logprobs


@contextmanager
def engine_for(folder, prepare=lambda device: None, **settings):
    settings = EngineSettings(**{"device": "cpu", "dtype": "float32", "max_total_tokens": 1024} | settings)
    with Recorder(None) as recorder, torch.inference_mode():
        device = open_device(settings, recorder)
        prepare(device)
        load, activity, sent = LoadModel(read_config(folder), settings, Topology()), Activity(), []
        group = TPGroup(0, 1, activity)
        rank = Startup(load, folder, device, group, recorder, activity, lambda progress: None, int).run()
        leader = Leader(rank, group, recorder, activity, sent.append)
        leader.sent = sent
        yield leader, recorder


def generate(engine, prompts, max_tokens, **sampling):
    """Each prompt's tokens, with the pool audited after every step."""
    counts = max_tokens if isinstance(max_tokens, list) else [max_tokens] * len(prompts)
    for index, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
        engine.handle(Submit(index, Prompt(prompt), SamplingParams(count, **sampling)))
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


def worst_error_with_images(engine, folder):
    """The same, for a batch of prompts with two images, none and one, which end at different times."""
    config = read_config(folder)
    family, image = vision_family(folder, config.vision, 4096), marker(config.family)
    prompts, pixels, worst = Prompts(config, Tokenizer(folder), object(), 1024, 1024), {}, 0.0
    cases = [
        (f" sun{image} sea{image}", [noise(150, 70), noise(40, 90)]),
        (" sea" * 9, []),
        (image, [noise(30, 30)]),
    ]
    for index, (text, images) in enumerate(cases):
        pictures = []
        for each in images:
            layout, array = family.process(each)
            pixels[key := bytes([len(pixels)])] = array.tobytes()
            pictures.append(RequestImage(b"", key, layout, None))
        sampling = SamplingParams(9 - 2 * index, logprobs=config.vocab_size, logit_bias={2: -100})
        engine.handle(Submit(index, prompts._input(text, pictures, "text", True).prompt, sampling))
    while not engine.scheduler.idle:
        engine.step()
        for asked in [x for x in engine.sent if isinstance(x, NeedPixels)]:
            engine.sent.remove(asked)
            engine.handle(Pixels(asked.key, pixels[asked.key]))
    for index, case in enumerate(cases):
        tokens = [token for message in engine.sent for token in message.tokens if token.request_id == index]
        prompt, expected = reference_logprobs(folder, *case, ids(tokens))
        ours = torch.tensor([[logprob for _, logprob in sorted(token.alternatives)] for token in tokens])
        worst = max(worst, float((ours - expected[len(prompt) - 1 : -1]).abs().nan_to_num(1e9).max()))
    return worst
