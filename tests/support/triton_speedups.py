"""Removes two costs of Triton's interpreter that have no effect on what a kernel computes."""

from dataclasses import replace


def speed_up_interpreter(monkeypatch):
    """Patches the interpreter until the end of the test."""
    from triton.runtime import interpreter

    # Every 32-bit operation is repeated in 64 bits, for an assertion that is only made with `debug`.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))

    # Every call of a device function patches `triton.language` again, though once a launch is enough.
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_language_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def launch_unpatched(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_language_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_unpatched)
