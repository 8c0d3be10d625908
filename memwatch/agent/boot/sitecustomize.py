"""`memwatch run` puts this folder on PYTHONPATH. Any Python must be able to parse this file."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start():  # type: () -> None
    """Loads this memwatch, whatever the environment has, and then hides it under another name."""
    from importlib import import_module, util

    def load(name, path, lazily):  # type: (str, str, bool) -> None
        spec = util.spec_from_file_location(name, path)
        if spec is not None and spec.loader is not None:
            spec.loader = util.LazyLoader(spec.loader) if lazily else spec.loader
            sys.modules[name] = module = util.module_from_spec(spec)
            spec.loader.exec_module(module)

    try:
        load("memwatch", os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py"), False)
        guest = import_module("memwatch.agent.guest")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "memwatch"]:
            sys.modules["_" + name] = sys.modules.pop(name)
    load("_memwatch.pynvml", os.environ["MEMWATCH_PYNVML"], True)
    guest.move_in()


def _run_the_program_s_own():  # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
    if sys.version_info >= (3, 10) and "MEMWATCH_RUN_DIR" in os.environ:
        try:  # noqa: SIM105
            _start()
        except Exception:  # The program must run. It is then watched from outside, and the report says so.
            pass
    _run_the_program_s_own()
