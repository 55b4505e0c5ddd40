"""Opens a model or a PEFT adapter that the user named, in a folder or on the Hub."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from turnax.algos.policy.transformer import Variables
from turnax.experiments.core.errors import UserError
from turnax.experiments.models.adapters import as_frozen
from turnax.experiments.models.hub import model_folder
from turnax.experiments.models.model import Model, read_model
from turnax.experiments.models.origin import Origin, origin_of
from turnax.experiments.models.peft_format import (
    ADAPTER_CONFIG,
    is_adapter,
    read_adapter,
    read_adapter_config,
)
from turnax.experiments.models.weights import has_weights, read_weights

_MODEL_FILES = "config.json", "generation_config.json", "model*.safetensors*"


def open_pretrained(
    name: str,
    revision: str | None,
    template_kwargs: Mapping[str, Any] | None = None,
    lender: Model | None = None,
) -> tuple[Model, Variables]:
    """Returns the model and its lazy weights. An adapter is frozen on top of its base model."""
    folder = model_folder(name, revision)
    if not is_adapter(folder):
        model = read_model(folder, template_kwargs, lender)
        model = dataclasses.replace(model, origin=origin_of(name, revision, folder))
        return model, read_weights(folder, model.arch)
    base, origin = find_base(name, folder)
    with _overlaid(base, folder) as both:
        model = dataclasses.replace(read_model(both, template_kwargs, lender), origin=origin)
    adapters = read_adapter(folder, read_adapter_config(folder, name), model.arch)
    return model, read_weights(base, model.arch) | as_frozen(adapters)


def find_base(name: str, folder: Path, with_weights: bool = True) -> tuple[Path, Origin | None]:
    """Finds the folder of the base model of the adapter `name`, whose own files are in `folder`.

    As in transformers, a local folder that also holds a whole model is its own base. That has no
    origin, since loading it by name would bring the adapter along.
    """
    config = read_adapter_config(folder, name)
    if Path(name).is_dir() and (folder / "config.json").is_file() and has_weights(folder):
        return folder, None
    base = config.base_model_name_or_path
    if not base:
        raise UserError(f"the {ADAPTER_CONFIG} of {name} has no base_model_name_or_path")
    inside = folder / Path(base).name
    if Path(base).is_absolute() and not Path(base).exists() and inside.is_dir():
        base = str(inside)  # the adapter was exported with its base, and has moved since
    revision = None if Path(base).is_dir() else config.revision
    try:
        base_folder = model_folder(base, revision, with_weights)
        origin = origin_of(base, revision, base_folder)
    except UserError as error:
        raise UserError(
            f"cannot open the base_model_name_or_path in the {ADAPTER_CONFIG} of {name}: {error}"
        ) from None
    if is_adapter(base_folder):
        raise UserError(f"the base model of the adapter {name} is another adapter, {base}")
    return base_folder, origin


@contextlib.contextmanager
def _overlaid(base: Path, adapter: Path) -> Iterator[Path]:
    """Yields the base's folder as it would be with the adapter's tokenizer, template and stops."""
    has_tokenizer = any(adapter.glob("tokenizer.*")) or (adapter / "vocab.json").is_file()
    patterns = _MODEL_FILES if has_tokenizer else ("*",)
    files = {path.name: path for pattern in patterns for path in base.glob(pattern)}
    for path in adapter.iterdir():
        if not (path.name == "config.json" or path.match("model*.safetensors*")):
            files[path.name] = path
    with tempfile.TemporaryDirectory() as temporary:
        for name, path in files.items():
            Path(temporary, name).symlink_to(path.absolute())
        try:
            yield Path(temporary)
        except UserError as error:
            raise UserError(str(error).replace(temporary, str(adapter))) from None
