"""The files that go with a model's weights: its tokenizer, its processor and its settings."""

import shutil
from pathlib import Path

TOKENIZER = (
    *(
        "tokenizer*.json",
        "tokenizer.model.v*",
        "special_tokens_map.json",
        "added_tokens.json",
        "*vocab*.json",
        "vocab*.txt",
    ),
    *("merges.txt", "*.model", "*.spm", "*.tiktoken", "tekken.json", "bpe.codes", "dict.txt"),
    *("normalizer.json", "emoji.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
PROCESSOR = ("*processor_config.json", "audio_tokenizer_config.json", "chat_template.json")
GENERATION_CONFIG = ("generation_config.json",)
#: What the `auto_map` of a config names, and what that imports.
CODE = ("*.py",)


def copy(patterns: tuple[str, ...], folders: list[Path], out: Path) -> bool:
    """Whether any of `folders` has such files. All come from the first, since a script may have
    changed its tokenizer, and two tokenizers' files do not mix."""
    for folder in folders:
        if not (found := {p for pattern in patterns for p in folder.glob(pattern) if p.is_file()}):
            continue
        for path in found if not folder.samefile(out) else ():
            target = out / path.relative_to(folder)
            target.parent.mkdir(exist_ok=True)
            target.unlink(missing_ok=True)  # It may be a link into the Hub's cache.
            shutil.copyfile(path, target)
        return True
    return False
