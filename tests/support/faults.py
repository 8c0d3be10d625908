"""Failures of allocation that a test can switch on in a running server, and the checks that follow them."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support.clients import assert_scores_match, generate, post
from tests.support.vision import as_base64, noise, reference_logprobs

POISON = 77
# The file `fault` says where a rank fails, and either how many times or whenever the poison is in the step.
FAILING = f"""
    import json, os, torch
    from memwatch_models.layers import GatedMlp, SelfAttention
    from memwatch_models.decoder import Decoder
    from memwatch_models.vision.base import Processor
    from memwatch_runtime.worker import engine
    from memwatch_runtime.worker import executor
    from memwatch_runtime.worker import tp_group
    from memwatch_runtime.worker import vision
    rank, now = next(int(x[7:]) for x in sys.orig_argv if x.startswith("--rank=")), {{}}
    execute = executor.Executor.execute
    def noting(self, plan, *rest):
        fault = json.load(open("fault")) if os.path.exists("fault") else {{}}
        if fault.get("id") != now.get("id"):
            now.clear()
            now.update(fault)
        now["phase_now"], now["device"] = "decode" if plan.is_decode else "prefill", self.runner.logits.device
        now["poisoned"] = any(piece.tokens[:1] == [{POISON}] for piece in plan.requests)
        return execute(self, plan, *rest)
    executor.Executor.execute = noting
    def failing(owner, name):
        healthy, site = getattr(owner, name), f"{{owner.__name__.rpartition('.')[2]}}.{{name}}"
        def call(*arguments, **options):
            here = (now.get("site"), now.get("rank")) == (site, rank)
            if here and now["phase"] in ("encode", now["phase_now"]):
                now["times"] -= 1
                if now["times"] >= 0 and (now["poisoned"] or not now["poison"]):
                    torch.empty(1 << 46, dtype=torch.uint8, device=now["device"])
            return healthy(*arguments, **options)
        setattr(owner, name, call)
    for owner, name in [
        (Decoder, "embed"), (Decoder, "logits"), (GatedMlp, "__call__"), (SelfAttention, "__call__"),
        (vision.Vision, "_upload"), (Processor, "normalise"), (engine, "sample"), (engine, "score"),
        (tp_group.dist, "all_reduce"),
    ]:
        failing(owner, name)
"""
#: (rank, phase, where). Between them they lie before, between and after a step's collectives.
SITES = [
    (1, "prefill", "Decoder.embed"),
    (1, "prefill", "GatedMlp.__call__"),
    (0, "prefill", "SelfAttention.__call__"),
    (1, "prefill", "Decoder.logits"),
    (0, "prefill", "engine.score"),
    (1, "decode", "GatedMlp.__call__"),
    (0, "decode", "engine.sample"),
    (1, "encode", "Vision._upload"),
    (0, "encode", "Vision._upload"),
    (1, "encode", "Processor.normalise"),
]


def inject(server, rank, phase, site, times=1, poison=False):
    fault = {"rank": rank, "phase": phase, "site": site, "times": times, "poison": poison}
    (server.folder / "next").write_text(json.dumps(fault | {"id": str(fault)}))
    (server.folder / "next").replace(server.folder / "fault")


def failures(server, rank):
    events = server.memory()["processes"][rank]["events"]
    return sum(event["count"] for event in events if event["kind"] == "out_of_memory")


def assert_answers_are_right(server, folder, tolerance=2e-4):
    """Three requests at once, with images that are in no cache."""
    assert post(server, "flush_cache").status_code == 200
    asked = [(f" sun {'moon ' * 9 * n}<image> and", noise(70, 50, n)) for n in range(3)]

    def ask(text, image):
        return generate(server, text=text, image_data=as_base64(image), logprob_start_len=0)

    with ThreadPoolExecutor(3) as pool:
        for (text, image), reply in zip(asked, pool.map(ask, *zip(*asked, strict=True)), strict=True):
            prompt, expected = reference_logprobs(folder, text, [image], reply["output_ids"])
            assert_scores_match(reply, expected, prompt, 0, tolerance)


def assert_survives(server, folder, rank, phase, site, tolerance=2e-4):
    before = failures(server, rank)
    inject(server, rank, phase, site)
    assert_answers_are_right(server, folder, tolerance)
    assert failures(server, rank) == before + 1
    memory = server.memory()
    assert [x["owners"]["kv/active"] for x in memory["ledgers"] if "kv/active" in x["owners"]] == [0, 0]
    assert ("oversized_allocation", rank, phase) in [
        (x["kind"], x["rank"], x["trigger"]) for x in memory["findings"]
    ]
