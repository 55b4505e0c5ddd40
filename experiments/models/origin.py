"""Where a pretrained model's weights came from, which an exported adapter has to say."""

from pathlib import Path
from typing import NamedTuple

from turnax.experiments.core.files import read_json_object
from turnax.experiments.models.hf_config import multimodal_of


class Origin(NamedTuple):
    name: str  # a Hub id, or the absolute path of a model folder
    revision: str | None
    is_multimodal: bool  # transformers then has other names for the text model's layers


def origin_of(name: str, revision: str | None, folder: Path) -> Origin:
    """Describes the model of that name, whose files are in `folder`."""
    config = read_json_object(folder / "config.json")
    if Path(name).is_dir():
        name = str(Path(name).absolute())
    multimodal = multimodal_of(config)
    return Origin(name, revision, is_multimodal=bool(multimodal and multimodal.loads_whole))
