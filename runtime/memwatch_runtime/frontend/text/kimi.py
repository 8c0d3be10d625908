"""Builds Kimi's tokenizer from its `tiktoken.model`, without running the code that comes with it."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from memwatch_models.families import read_json

VOCABULARY = "tiktoken.model"
# The file has only the merges. This pattern first splits text as it was split in training: Han characters
# apart from the rest, and words where their case changes.
_UPPER, _LOWER = (
    rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        *(r"\p{Han}+", _WORD % f"{_UPPER}*{_LOWER}+", _WORD % f"{_UPPER}+{_LOWER}*", r"\p{N}{1,3}"),
        *(r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """Reads the vocabulary. The method that this replaces needs the tiktoken package."""
        lines = map(bytes.split, Path(tiktoken_url).read_bytes().strip().splitlines())
        return {base64.b64decode(token): int(rank) for token, rank in lines}


def load(folder: Path) -> Any:
    """Returns the checkpoint's tokenizer as a `PreTrainedTokenizerFast`."""
    settings = read_json(folder / "tokenizer_config.json")
    backend = _Converter(str(folder / VOCABULARY), PATTERN).converted()  # type: ignore[no-untyped-call]
    added = {int(index): token for index, token in settings["added_tokens_decoder"].items()}
    for index in range(backend.get_vocab_size(), max(added) + 1):
        token = added.get(index, {"content": f"<|reserved_token_{index}|>"})
        backend.add_tokens(
            [AddedToken(token["content"], special=token.get("special", True), normalized=False)]
        )
    template = settings.get("chat_template")
    if (path := folder / "chat_template.jinja").exists():
        template = path.read_text(encoding="utf-8-sig")
    named = {
        name: settings[name] for name in ("bos_token", "eos_token") if isinstance(settings.get(name), str)
    }
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)
