"""The front end's buffers are owners in its ledger."""

from memwatch import Recorder
from memwatch.agent.channel import ask
from memwatch.ledger import HOST
from memwatch.recording.live import process_from_reading
from memwatch.recording.runs import open_run
from memwatch_runtime.frontend.buffers import new_buffers


def test_a_buffer_is_in_live_readings_and_in_the_recording(tmp_path):
    with Recorder(tmp_path, role="frontend") as recorder:
        new_buffers(recorder, {"replies/output": 100})["replies/output"].held = 7
        processes = [process_from_reading(x) for x in (recorder.reading(), ask(recorder.address, "read", 60))]
    processes += open_run(tmp_path).processes
    assert [process.last(HOST).ledger.owners.get("replies/output") for process in processes] == [7] * 3
