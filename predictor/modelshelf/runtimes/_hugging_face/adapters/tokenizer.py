"""The tokenizer that was saved with an adapter. Adapters with the same files share one."""

import hashlib
import re
from pathlib import Path
from typing import Any

import transformers

from ..pretrained import Pretrained

_MAIN_FILES = re.compile(r"tokenizer.*|vocab.*|.*\.(model|spm)")
_OTHER_FILES = re.compile(r"(merges|special_tokens|added_tokens|chat_template|bpe).*")


def tokenizer_for(folder: Path, base: Pretrained, **overrides: Any) -> Any:
    """The base's, if the adapter has none."""
    folder = folder / "tokenizer" if (folder / "tokenizer").is_dir() else folder
    files = [file for file in folder.iterdir() if file.is_file()]
    if not (own := [file for file in files if _MAIN_FILES.fullmatch(file.name)]):
        return base.tokenizer
    own += [file for file in files if _OTHER_FILES.fullmatch(file.name)]
    own += folder.glob("additional_chat_templates/*.jinja")
    digest = hashlib.sha256(repr(overrides).encode())
    for file in sorted(own):
        digest.update(file.read_bytes())
    if (tokenizer := base.tokenizers.get(key := digest.hexdigest())) is None:
        tokenizer = base.tokenizers[key] = transformers.AutoTokenizer.from_pretrained(
            folder, config=base.network.config, trust_remote_code=False, **overrides
        )
    return tokenizer
