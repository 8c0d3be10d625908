"""Case 2: pause did nothing on data-parallel ranks. And all else that a pause or an update can get wrong."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.memory_loads import cycle, resident
from harness.servers import HTTP, serving
from memwatch.units import MIB
from tests.support.checkpoints import reference_greedy, write_checkpoint
from tests.support.clients import generate, post, workers
from tests.support.engines import random_prompts
from tests.support.programs import plant, wait_for

PROMPTS = random_prompts(70, 40)
# On the last rank, while a file of the fault's name exists.
FAULTS = """
    import mmap, os, zlib
    from memwatch import MemwatchError
    from memwatch.probes.machine import Amount
    from memwatch_models.weights import Checkpoint
    from memwatch_runtime.devices.cpu import CpuDevice
    release, available, read_into = CpuDevice.release, CpuDevice.available, Checkpoint.read_into
    def releasing(*arguments):
        if os.path.exists("paged"):  # As the kernel does with a library's pages, at any moment.
            file = open("paged", "rb")
            mapped[:] = [] if mapped else [mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)]
            [zlib.crc32(each) for each in mapped]
        return os.path.exists("inactive") or release(*arguments)
    CpuDevice.release, mapped = releasing, []
    CpuDevice.available = lambda x: Amount(1 << 20, "free") if os.path.exists("crowded") else available(x)
    def failing(checkpoint, part, target):
        path = str(checkpoint._stored[part.name].path)
        if "layers.1" in part.name and os.path.exists("unreadable") and open("unreadable").read() in path:
            raise MemwatchError("the disk failed")
        read_into(checkpoint, part, target)
    Checkpoint.read_into = failing
"""


def changed(folder, target, change):
    shutil.copytree(folder, target)
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 8192,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    old = write_checkpoint(root / "first", "llama", **sizes)
    return old, changed(old, root / "second", lambda w: w.update({name: x.flip(0) for name, x in w.items()}))


@pytest.fixture(scope="module")
def expected(models):
    old, new = ([reference_greedy(folder, prompt, 4) for prompt in PROMPTS] for folder in models)
    assert old != new
    return {"old": old, "new": new}


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    env = plant(tmp_path_factory.mktemp("plant"), FAULTS, rank=3)
    with serving(models[0], "--device=cpu", "--tp-size=2", "--dp-size=2", env=env) as server:
        yield server
        assert "Traceback" not in server.log


def answers(server):
    """Each prompt goes to each replica, since the copies of one are sent together."""
    params = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True, "n": 6}
    replies = [
        post(server, "generate", input_ids=prompt, sampling_params=params).json() for prompt in PROMPTS
    ]
    assert all(reply["output_ids"] == copies[0]["output_ids"] for copies in replies for reply in copies)
    return [copies[0]["output_ids"] for copies in replies]


def sleeping(server):
    return HTTP.get(f"{server.url}/is_sleeping").json()["is_sleeping"]


def call(server, route, status=200, **body):
    response = post(server, route, **body) if body else HTTP.post(f"{server.url}/{route}", timeout=60)
    assert response.status_code == status, response.text
    return response.json()


def update(server, folder, status=200):
    reply = call(server, "update_weights_from_disk", status, model_path=str(folder))
    assert reply["success"] == (status == 200)
    return reply["message"]


@contextmanager
def fault(server, name, text=""):
    (server.folder / name).write_text(text)
    try:
        yield
    finally:
        (server.folder / name).unlink()


def test_every_rank_frees_its_weights_and_kv_says_so_and_answers_the_same_afterwards(server, expected):
    assert answers(server) == expected["old"]
    ledgers = workers(server)
    assert len({ledger["plan"]["kv"] for ledger in ledgers}) == 1
    before = [resident(ledger["pid"])() for ledger in ledgers]
    ranks = call(server, "release_memory_occupation")["ranks"]
    for ledger, awake, account in zip(ledgers, before, ranks, strict=True):
        held = sum(size for owner, size in ledger["owners"].items() if owner.startswith(("weights", "kv/")))
        assert awake - resident(ledger["pid"])() >= 0.98 * held > 10 * MIB
        assert (account["rank"], account["expected_bytes"]) == (ledger["rank"], pytest.approx(held, rel=0.02))
        assert account["freed_bytes"] == pytest.approx(held, abs=2 * MIB)
        assert ("weights" in account["remaining"], "baseline/imports" in account["remaining"]) == (
            False,
            True,
        )

    assert [rank["expected_bytes"] for rank in call(server, "release_memory_occupation")["ranks"]] == [0] * 4
    assert (sleeping(server), call(server, "generate", 503, text="a")["error"]["code"]) == (True, "paused")
    assert [
        HTTP.get(f"{server.url}/{x}").status_code for x in ("health", "health_generate", "flush_cache")
    ] == [200] * 3
    assert call(server, "resume_memory_occupation", tags=["weights"])["paused"] == ["kv_cache", "cuda_graph"]
    call(server, "generate", 503, text="a")
    for _ in range(2):
        call(server, "resume_memory_occupation")
    assert generate(server, input_ids=PROMPTS[0])["meta_info"]["cached_tokens"] == 0
    assert (sleeping(server), answers(server), server.memory()["findings"]) == (False, expected["old"], [])


def test_mapped_files_that_come_or_go_during_a_pause_are_not_in_its_account(server):
    with fault(server, "paged", "x" * 8 * MIB):
        for _ in ("they come", "they go"):
            account = call(server, "release_memory_occupation", tags=["weights"])["ranks"][3]
            call(server, "resume_memory_occupation")
            assert account["freed_bytes"] == pytest.approx(account["expected_bytes"], abs=2 * MIB)
    assert server.memory()["findings"] == []


def test_fifty_cycles_leave_under_8_mib_behind(server, expected):
    levels = [resident(ledger["pid"]) for ledger in server.memory()["ledgers"]]
    cycle(server, 1)
    before = [level() for level in levels]
    cycle(server, 50)
    assert max(level() - start for level, start in zip(levels, before, strict=True)) < 8 * MIB
    assert answers(server) == expected["old"]


@pytest.mark.parametrize("level", [0, 1, 2])
def test_vllm_s_routes(server, expected, level):
    assert len(call(server, f"sleep?level={level}")["paused"]) == (3 if level else 0)
    call(server, "generate", 503, text="a")
    if level:
        assert call(server, "wake_up?tags=weights")["is_sleeping"]
    call(server, "wake_up?tags=kv_cache" if level else "wake_up")
    assert (sleeping(server), answers(server)) == (False, expected["old"])


def test_a_mistaken_or_foreign_call_changes_nothing(server):
    assert (
        "kv_cache"
        in call(server, "release_memory_occupation", 400, tags=["weights", "kv"])["error"]["message"]
    )
    call(server, "release_memory_occupation", 400, tag="weights")
    for route in ("wake_up?tags=kv", "sleep?level=3", "update_weights_from_disk"):
        call(server, route, 400)
    for route in (
        "sleep",
        "wake_up",
        "release_memory_occupation",
        "resume_memory_occupation",
        "update_weights_from_disk",
    ):
        assert (
            HTTP.post(f"{server.url}/{route}", headers={"origin": "http://other.example"}).status_code == 403
        )
    assert not sleeping(server)


def test_a_running_request_finishes_first_or_the_pause_is_refused(server):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(generate, server, 150, text="a")
        wait_for(lambda: any(ledger["owners"]["kv/active"] for ledger in workers(server)))
        assert call(server, "sleep?timeout=0", 400)["error"]["code"] == "busy"
        call(server, "sleep?timeout=60")
        assert len(running.result()["output_ids"]) == 150
    call(server, "wake_up")


def test_if_a_neighbour_took_the_memory_of_one_rank_all_stay_paused(server, expected):
    call(server, "sleep")
    with fault(server, "crowded"):
        message = call(server, "wake_up", 409)["error"]["message"]
    assert ("rank 3: " in message, "MiB is missing" in message, sleeping(server)) == (True, True, True)
    assert [ledger["owners"]["weights"] for ledger in workers(server)] == [0] * 4
    call(server, "wake_up")
    assert answers(server) == expected["old"]


def test_a_checkpoint_that_has_changed_is_refused_until_it_is_put_back(server, models, expected, tmp_path):
    def nudge(weights):  # One value, which only the second rank of each replica has.
        weights["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1

    file, nudged = models[0] / "model.safetensors", changed(models[0], tmp_path / "nudged", nudge)
    name, original = "model.layers.0.mlp.gate_proj.weight", file.read_bytes()
    rolled = changed(models[0], tmp_path / "rolled", lambda w: w.update({name: w[name].roll(64, 1)}))
    call(server, "sleep")
    for content in ((nudged / file.name).read_bytes(), (rolled / file.name).read_bytes(), original[:-9]):
        file.write_bytes(content)
        assert "has changed since it was loaded" in call(server, "wake_up", 409)["error"]["message"]
        assert [ledger["owners"]["weights"] for ledger in workers(server)] == [0] * 4
    file.write_bytes(original)
    call(server, "wake_up")
    assert answers(server) == expected["old"]


def test_an_update_while_awake_or_between_partial_resumes_drops_stale_kv(server, models, expected):
    update(server, models[1])
    assert HTTP.get(f"{server.url}/get_model_info").json()["model_path"] == str(models[1])
    assert answers(server) == expected["new"]
    cycle(server, 1)
    assert answers(server) == expected["new"]
    for resumed, folder, name in ((["weights"], models[0], "old"), (["kv_cache"], models[1], "new")):
        call(server, "release_memory_occupation")
        call(server, "resume_memory_occupation", tags=resumed)
        update(server, folder)
        call(server, "resume_memory_occupation")
        assert answers(server) == expected[name]
    update(server, models[0])


def test_requests_that_come_during_an_update_wait_and_get_one_set_of_weights(server, models, expected):
    def ask(_):
        return generate(server, input_ids=PROMPTS[0])["output_ids"]

    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(ask, range(30))
        update(server, models[1])
        update(server, models[0])
        assert {tuple(reply) for reply in replies} <= {tuple(each[0]) for each in expected.values()}


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda w: w.pop(NORM), f"no tensor {NORM}"),
        (lambda w: w.update({NORM: torch.ones(3)}), "shape [3]"),
        (lambda w: w.update({NORM: w[NORM].float()}), "would be rounded"),
        (lambda w: w.update({NORM: w[NORM].to(torch.int16)}), "stored as I16"),
        (lambda w: w.update({"extra": torch.ones(3)}), "such as extra"),
        # Only the second rank of each replica has this value.
        (
            lambda w: w["model.layers.1.mlp.up_proj.weight"][-1, -1].fill_(torch.nan),
            "rank 1, 3: model.layers.1",
        ),
        ("cut short", "cut short"),
        ("other config", "norm_eps"),
        ("missing", "neither a folder"),
    ],
)
def test_a_wrong_checkpoint_leaves_the_old_weights_serving(server, models, expected, tmp_path, change, named):
    folder = tmp_path / "wrong"
    if change != "missing":
        changed(models[1], folder, change if callable(change) else len)
    if change == "cut short":
        (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    if change == "other config":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    assert named in update(server, folder, 400)
    assert generate(server, input_ids=PROMPTS[1])["output_ids"] == expected["old"][1]


def test_a_failure_half_way_restores_the_old_weights_or_serves_nothing(server, models, expected):
    with fault(server, "unreadable", "second"):
        assert "old weights were restored" in update(server, models[1], 400)
    assert answers(server) == expected["old"]
    with fault(server, "unreadable"):
        assert "could not be restored" in update(server, models[1], 503)
    cycle(server, 1)
    call(server, "generate", 503, text="a")
    assert HTTP.get(f"{server.url}/health").status_code == 503
    update(server, models[1])
    assert answers(server) == expected["new"]


def test_a_rank_on_which_pause_does_nothing_is_named(server):
    with fault(server, "inactive"):
        ranks = call(server, "release_memory_occupation")["ranks"]
    assert [rank["freed_bytes"] > rank["expected_bytes"] / 2 for rank in ranks] == [True, True, True, False]
    findings = server.memory()["findings"]
    assert [(x["kind"], x["rank"], x["owner"]) for x in findings] == [("pause_shortfall", 3, "weights")], [
        x["message"] for x in findings
    ]
    assert findings[0]["bytes"] == pytest.approx(ranks[3]["remaining"]["weights"], rel=0.2)
