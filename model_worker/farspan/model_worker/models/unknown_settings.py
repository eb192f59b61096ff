"""Finds the settings of a config that a family's reader left unread, and that may change the model's results.

Configs also hold notes from the tools that wrote them, so an unread key counts only if its name has a word for some
part of the computation, and its value does not switch that off.
"""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from farspan.common.errors import StartupError
from farspan.model_worker.models.hf_config import ConfigFile, KeyPath, shown

logger = logging.getLogger(__name__)

_COMPUTATION = re.compile(
    r"attn|attention|causal|window|chunk|sink|alibi|rope|rotary|position|norm|eps(ilon)?\b|scal(e|ing|ar)|multiplier"
    r"|factor|softcap|clip|clamp|limit|bias|logit|expert|moe|rout(e|ing)|scor(e|ing)|mlp|ffn|glu|activation|residual"
    r"|embed|head|layer|latent|lora rank|sparse|\b(act|gate|gated|qk|qkv|kv|swa|mup|index|indexer)\b"
)
_NO_EFFECT = re.compile(
    r"vision|image|video|audio|projector|spatial"  # of towers that are not run
    r"|mtp|nextn"  # of draft heads, likewise
    r"|drop|loss|jitter|output (router|attentions|hidden)|chunk size feed forward"  # of training and of transformers
    r"|dtype|fp32|flash attn|implementation|\bimpl\b|token (id|index)|quantization config|compression config"
)
_ON_BY_DEFAULT = ("is_causal", "use_rope", "scale_attn_weights", "norm_topk_prob")  # so that false is the change
_READ_ELSEWHERE = ("architectures", "quantization_config", "compression_config")


def check_unknown_settings(config: ConfigFile, *, only_warn: bool) -> None:
    """Call it once the family has read the config."""
    for path, value in config.unknown():
        words = " ".join(path).replace("_", " ").lower()
        if bool(value) != (path[-1] in _ON_BY_DEFAULT) and _COMPUTATION.search(words) and not _NO_EFFECT.search(words):
            setting = f"config.json sets {'.'.join(path)} to {shown(value)}"
            if only_warn:
                logger.warning("%s, which this architecture does not read", setting)
                continue
            removal = "".join(f"{{{json.dumps(key)}: " for key in path) + "null" + "}" * len(path)
            raise StartupError(
                f"{setting}: that is not implemented for this architecture, and may change its results. "
                f"To run without it, pass --hf-overrides '{removal}'"
            )


def check_overrides_were_read(config: ConfigFile, overrides: dict[str, Any]) -> None:
    """Other services read config.json as it is, so only the language model's settings can be overridden."""
    for path in _set_paths(overrides):
        if not config.was_read(path) and set(path).isdisjoint(_READ_ELSEWHERE):
            hint = "; its settings are in text_config" if "text_config" in config and path[0] != "text_config" else ""
            raise StartupError(
                f"--hf-overrides sets {'.'.join(path)}, which would have no effect on this language model{hint}"
            )


def _set_paths(values: dict[str, Any]) -> Iterator[KeyPath]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from ((key, *path) for path in _set_paths(value))
        elif value is not None:
            yield (key,)
