"""Writes what a run has trained as a folder that transformers loads."""

import json
from pathlib import Path

from turnax.algos.policy.transformer import Variables
from turnax.experiments.core.buckets import taking_urls
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import atomic, local_path, naming_disk_errors, writing_to
from turnax.experiments.core.placement import on_host
from turnax.experiments.models.model import Model
from turnax.experiments.models.weights import merge_adapters, write_weights
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.runs.policies import trained_policy


@taking_urls("run", "out")
def export(run: str | Path, out: str | Path, *, checkpoint: str | None = None) -> None:
    """Float32 weights, with any adapters merged in, and the model's tokenizer and template."""
    _new_folder(out)  # before the slow part
    write_model(*trained_policy(RunFolder(Path(run)), checkpoint), out)


def _new_folder(out: str | Path) -> Path:
    out = local_path(out).resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder")
    return out


def write_model(model: Model, variables: Variables, out: str | Path) -> None:
    out = _new_folder(out)
    config = json.loads(model.files["config.json"])
    config |= dict.fromkeys({"dtype"} | (config.keys() & {"torch_dtype"}), "float32")
    # A model's own config may not list the token that its template, and so training, stops at.
    end, generation = model.chat.end_id, json.loads(model.files.get("generation_config.json", "{}"))
    stop_ids = [end, *sorted(model.chat.stop_ids - {end})]
    configs = {
        "config.json": config | {"eos_token_id": stop_ids if stop_ids[1:] else end},
        "generation_config.json": generation | {"eos_token_id": stop_ids},
    }
    with writing_to(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with naming_disk_errors(out), atomic(out) as partial:
            model.write(partial)
            for name, content in configs.items():
                (partial / name).write_text(json.dumps(content, indent=2) + "\n")
            write_weights(partial, merge_adapters(model.arch, on_host(variables)))
