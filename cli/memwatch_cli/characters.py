"""Makes every command's output fit a locale that lacks some characters, such as ASCII."""

import codecs
import io
import sys
import unicodedata

_HANDLER = "memwatch.lookalike"
#: ASCII replacements. Each is one character, so that tables and charts keep their columns.
_LOOKALIKES = dict(zip("▁▂▃▄▅▆▇█■▏┤─━·…×−»", "__..=+*##||--..x->", strict=True))


def fit_output_to_the_locale() -> None:
    """Makes stdout and stderr write a similar ASCII character for each one that they cannot encode."""
    codecs.register_error(_HANDLER, _replace)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_HANDLER)


def _replace(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    return "".join(map(_lookalike, error.object[error.start : error.end])), error.end


def _lookalike(character: str) -> str:
    unaccented = unicodedata.normalize("NFKD", character)[0]
    return _LOOKALIKES.get(character, unaccented if unaccented.isascii() else "?")
