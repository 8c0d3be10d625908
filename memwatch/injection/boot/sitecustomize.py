"""Installs the stub. `memwatch run` puts this folder on PYTHONPATH, so any Python must parse this file."""

import os
import sys


def _install(here):  # type: (str) -> None
    """Loads this memwatch, whatever the environment has, without leaving a name in `sys.modules`."""
    path = os.path.join(os.path.dirname(here), "isolation.py")
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader("memwatch.injection.isolation", path)
    isolation = type(sys)(loader.name)
    isolation.__file__ = path
    # Without cached bytecode, every child process would compile our modules again.
    setting, sys.dont_write_bytecode = sys.dont_write_bytecode, sys.pycache_prefix is not None
    try:
        exec(loader.get_code(loader.name), vars(isolation))
        isolation.install(os.environ["MEMWATCH_WATCHER"], os.environ["MEMWATCH_PYNVML"])
    finally:
        sys.dont_write_bytecode = setting


if __name__ == "sitecustomize":
    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _here]
    sys.path_importer_cache.pop(_here, None)
    if sys.version_info >= (3, 10) and "MEMWATCH_WATCHER" in os.environ:
        try:  # noqa: SIM105
            _install(_here)
        except Exception:  # The program must run. It is then watched from outside, and the report says so.
            pass
    # The program's own sitecustomize takes our place. If it has none, `site` expects the ImportError.
    _ours = sys.modules.pop("sitecustomize")
    __import__("sitecustomize")
