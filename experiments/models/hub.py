"""Finds the folder of a model or an adapter, and downloads one that is on the Hugging Face Hub."""

import re
from pathlib import Path

from turnax.experiments.config.schema import TINY
from turnax.experiments.core.errors import UserError, describe, suggestion
from turnax.experiments.core.files import read_json_object
from turnax.experiments.models.hf_config import read_architecture
from turnax.experiments.models.model import DESCRIPTION
from turnax.experiments.models.peft_format import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    is_adapter,
    read_adapter_config,
)


def model_folder(name: str, revision: str | None, with_weights: bool = True) -> Path:
    if Path(name).is_dir():
        if revision:
            raise UserError(f"{name} is a plain model folder, and has no revision {revision!r}")
        return Path(name)
    if Path(name).exists():
        raise UserError(f"policy {name} is a file. Name the folder that holds the model.")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or Path(name).parent.is_dir():
        hint = suggestion(name, [TINY])
        raise UserError(
            f"there is no model {name!r}: a policy is {TINY!r}, a folder, or a Hub id such as "
            f"OWNER/NAME. {hint if hint.startswith('Did') else ''}".strip()
        )
    # The config comes first, so that an unsupported model is refused before its weights download.
    configs = _download(name, revision, ["config.json", ADAPTER_CONFIG])
    if is_adapter(configs):
        read_adapter_config(configs, name)
    else:
        read_architecture(read_json_object(configs / "config.json"), name)
    patterns = [*DESCRIPTION, ADAPTER_CONFIG]
    if with_weights:
        patterns += ["model*.safetensors*", ADAPTER_WEIGHTS]
    return _download(name, revision, patterns)


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub client and its HTTP library share no base class
        raise UserError(
            f"there is no folder {name!r}, and no such model came from the Hugging Face Hub "
            f"({describe(error)})"
        ) from None
