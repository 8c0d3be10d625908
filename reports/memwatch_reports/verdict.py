"""Renders the verdict of `memwatch check` as text, JSON or JUnit XML."""

import json
from dataclasses import asdict
from xml.etree import ElementTree

from rich.console import Group, RenderableType

from memwatch.leakcheck.verdict import FAILING, Verdict
from memwatch.recording.records import Run
from memwatch_reports.as_json import summary
from memwatch_reports.terminal import finding_lines, plain

_STYLES = {"pass": "bold green", "leak": "bold red", "undecided": "bold yellow"}


def as_text(verdict: Verdict, run: Run | None) -> RenderableType:
    parts: list[RenderableType] = [
        plain(f"{verdict.result.upper()}: ", _STYLES[verdict.result])
        + plain(verdict.sentence, "not bold default")
    ]
    parts += [plain(doubt, "yellow") for doubt in verdict.doubts]
    for finding in verdict.findings:
        parts += ["", *finding_lines(finding)]
    return Group(*parts, "", *(plain(line, "dim") for line in _coverage(verdict, run)))


def as_json(verdict: Verdict, run: Run | None) -> str:
    """Returns the JSON of the run's report, with the verdict's fields added."""
    fields = asdict(verdict) | {"verdict": verdict.result, "smallest_leak_bytes": verdict.smallest_leak_bytes}
    fields["watched"] = fields.pop("processes")
    del fields["result"]
    return json.dumps((summary(run) if run else {"format": 1, "ledgers": []}) | fields, indent=2) + "\n"


def as_junit(verdict: Verdict, run: Run | None) -> str:
    """Returns a test suite with a case for each process, and one for the check as a whole."""
    suite = ElementTree.Element("testsuite", name="memwatch check")

    def case(name: str, outcome: str | None, message: str = "", text: str = "") -> None:
        element = ElementTree.SubElement(suite, "testcase", classname="memwatch", name=plain(name).plain)
        if outcome is not None:
            ElementTree.SubElement(element, outcome, message=plain(message).plain).text = plain(text).plain

    for process in verdict.processes:
        found = [x for x in verdict.findings if x.kind in FAILING and process.endswith(f"(pid {x.pid})")]
        # The name has no PID, so that CI can follow a case from run to run.
        name, text = process.rpartition(" (pid")[0], "\n\n".join(finding.explanation() for finding in found)
        outcome = "failure" if found else "skipped" if verdict.doubts else None
        case(name, outcome, found[0].message if found else "undecided", text)
    case(
        "a verdict was reached",
        "error" if verdict.result == "undecided" else None,
        verdict.sentence,
        "\n".join(verdict.doubts),
    )
    ElementTree.SubElement(suite, "system-out").text = plain(
        "\n".join([verdict.sentence, *_coverage(verdict, run)])
    ).plain
    for attribute, tag in (
        ("tests", "testcase"),
        ("failures", "failure"),
        ("errors", "error"),
        ("skipped", "skipped"),
    ):
        suite.set(attribute, str(len(list(suite.iter(tag)))))
    ElementTree.indent(suite)
    return ElementTree.tostring(suite, "unicode", xml_declaration=True) + "\n"


def _coverage(verdict: Verdict, run: Run | None) -> list[str]:
    """Returns the lines that say what the check watched, sent and left out."""
    kinds = ", ".join(f"{kind} ({count:,})" for kind, count in verdict.requests.items())
    return [
        f"Watched: {', '.join(verdict.processes) or 'no process'}.",
        f"Sent: {kinds or 'nothing'}.",
        *(f"Not covered: {line}" for line in verdict.not_covered),
        *([f"Recording: memwatch report {run.path}"] if run else []),
    ]
