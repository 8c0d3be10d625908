"""Checks that the `serve` extra is installed, for the commands that need the server's packages."""

import json
import shlex
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement

from memwatch.errors import MemwatchError


def require_serve_extra() -> None:
    """Raises `MemwatchError`, with the command to run, if a package of the extra is absent or too old."""
    try:
        installed = metadata.distribution("memwatch")
    except metadata.PackageNotFoundError:
        return  # It runs straight from a checkout, so there is no list of requirements to check.
    requirements = map(Requirement, installed.requires or ())
    in_extra = [x for x in requirements if x.marker is not None and x.marker.evaluate({"extra": "serve"})]
    if unmet := list(filter(None, map(_unmet, in_extra))):
        raise MemwatchError(
            f"this command needs the `serve` extra, and this environment lacks {', '.join(unmet)}.\n"
            "`run`, `report` and `check --url` work without it.\n"
            f"{_how_to_install(installed)}"
        )


def _unmet(requirement: Requirement) -> str | None:
    """Describes the requirement if the environment does not meet it."""
    try:
        version = metadata.version(requirement.name)
    except metadata.PackageNotFoundError:
        return requirement.name
    if requirement.specifier.contains(version, prereleases=True):
        return None
    return f"{requirement.name}{requirement.specifier} (it has {version})"


def _how_to_install(installed: metadata.Distribution) -> str:
    """Returns the instruction. memwatch is not on PyPI, so its command always names a path or a URL."""
    pip = f"{shlex.quote(sys.executable)} -m pip install"
    if arguments := _pip_arguments(installed):
        return f"To install it, run:\n  {pip} {shlex.join(arguments)}"
    return f'To install it, run this in a clone of memwatch:\n  {pip} ".[serve]"'


def _pip_arguments(installed: metadata.Distribution) -> list[str]:
    """Returns pip's arguments for the source that memwatch came from, or none if that is unknown or gone."""
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if (url := origin.get("url")) is None:
        return []
    if vcs := origin.get("vcs_info"):
        url = url.replace("file:///", "file://localhost/", 1)  # pip 23 refuses a URL without a host here.
        return [f"memwatch[serve] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    if not url.startswith("file:"):
        return [f"memwatch[serve] @ {url}"]
    path = Path(unquote(urlsplit(url).path))
    editable = ["-e"] if origin.get("dir_info", {}).get("editable") else []
    return [*editable, f"{path}[serve]"] if path.exists() else []
