"""Each stated limit, at it and past it, in processes that may take only so much memory and time."""

import base64
import os
import resource
import shutil
import subprocess

import psutil
import pytest
from PIL import Image

from harness.memory_loads import resident
from harness.servers import COMMAND, HTTP, serving
from memwatch.units import GIB, MIB
from tests.support.programs import wait_for
from tests.support.vision import as_base64, noise, saved

ONE_TOKEN = {"sampling_params": {"max_new_tokens": 1}}


@pytest.fixture(scope="module")
def server(vision_checkpoint):
    with serving(vision_checkpoint(), "--device=cpu") as server:
        room = (
            psutil.Process(server.process.pid).memory_info().data + 25 * 50_000_000
        )  # The most for each pixel.
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (room, room))
        yield server


def image(data):
    return {"text": "<image>", "image_data": data, **ONE_TOKEN}


CASES = {
    "a full body": (200, lambda: {"text": "a", "user": "x" * (32 * MIB - 200), **ONE_TOKEN}),
    "a longer body": (413, lambda: {"text": "x" * 32 * MIB}),
    "a body of text": (400, lambda: {"text": "x " * 15 * MIB}),
    "a body of numbers": (400, lambda: {"input_ids": [300] * 6 * MIB}),
    "a body of empty lists": (400, lambda: {"input_ids": [[]] * 10 * MIB}),
    "the whole context": (200, lambda: {"input_ids": [9] * 1023, **ONE_TOKEN}),
    "a token more": (400, lambda: {"input_ids": [9] * 1024, **ONE_TOKEN}),
    "128 prompts": (200, lambda: {"text": ["a"] * 128, **ONE_TOKEN}),
    "129 prompts": (400, lambda: {"text": ["a"] * 129}),
    "the most stops": (200, lambda: {"text": "a", "sampling_params": {"stop": ["ab" * 512] * 32}}),
    "a stop more": (400, lambda: {"text": "a", "sampling_params": {"stop": ["a"] * 33}}),
    "the most pixels": (200, lambda: image(as_base64(Image.new("RGBA", (10_000, 5000))))),
    "a row more": (400, lambda: image(as_base64(Image.new("1", (10_000, 5001))))),
    "the largest file": (200, lambda: image(base64.b64encode(saved(noise(2640, 2640), "BMP")).decode())),
    "a larger file": (400, lambda: image(base64.b64encode(saved(noise(2650, 2650), "BMP")).decode())),
    "17 images": (400, lambda: image([as_base64(noise(9, 9))] * 17) | {"text": "<image>" * 17}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_server(server, case):
    (status, body), held = CASES[case], resident(server.process.pid)
    before = held()
    response = HTTP.post(f"{server.url}/generate", json=body(), timeout=60)
    assert (response.status_code, "Traceback" in server.log) == (status, False), response.text
    wait_for(lambda: held() < before + 100 * MIB)


def capped(*arguments, **options):
    limits = f"--data={300 * MIB}", "--cpu=60"
    done = subprocess.run(
        [shutil.which("prlimit"), *limits, *COMMAND, *arguments], capture_output=True, **options
    )
    assert b"Traceback" not in done.stderr
    return done


def test_a_log_that_is_one_line_and_larger_than_memory():
    with subprocess.Popen(["head", "-c", "400M", "/dev/zero"], stdout=subprocess.PIPE) as zeros:
        assert capped("explain", stdin=zeros.stdout).returncode in (0, 2)


def test_a_snapshot_past_the_limit_is_refused_unread(tmp_path):
    (path := tmp_path / "snapshot.pickle").write_bytes(b"\x80\x04\x95")
    os.truncate(path, 2 * GIB + 1)
    done = capped("explain", path)
    assert (done.returncode, b"2.00 GiB" in done.stderr or b"2 GiB" in done.stderr) == (2, True)
