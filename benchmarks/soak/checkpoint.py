"""A tiny M3 with a vision tower, for `--load-format dummy`. Its tokens are bytes and M3's markers."""

import json
import shutil
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

_CONFIG = Path(__file__).parents[1] / "models" / "m3-tiny" / "config.json"
_SPECIAL = ("]~b]", "[e~[", "]<]image[>[", "]<]video[>[", "]<]start of image[>[", "]<]end of image[>[")
_MARKERS = ("</mm:think>", "<mm:think>", "]<]minimax[>[")
_TEMPLATE = """\
{{ tools | tojson if tools }}
{%- for turn in messages %}]~b]{{ turn.role }}:
{%- if turn.content is string %}{{ turn.content }}
{%- else %}{% for part in turn.content %}{{ part.text or ']<]image[>[' }}{% endfor %}{% endif %}[e~[
{%- endfor %}]~b]assistant:{{ '<mm:think>' if thinking_mode == 'enabled' }}"""

END_OF_THOUGHT = 256 + len(_SPECIAL)


def write_checkpoint(folder: Path) -> None:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in _MARKERS])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    shutil.copy(_CONFIG, folder)
