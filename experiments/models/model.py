"""A model apart from its weights: the architecture, the tokenizer and the chat template."""

import dataclasses
import datetime
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.transformer import Transformer
from turnax.experiments.core.errors import UserError, describe, suggestion
from turnax.experiments.core.files import read_json_object
from turnax.experiments.models.chat import Chat
from turnax.experiments.models.hf_config import context_length, read_architecture, text_config
from turnax.experiments.models.origin import Origin
from turnax.experiments.models.template import Message, Tools
from turnax.experiments.models.tiny import is_tiny, tiny_chat
from turnax.experiments.models.weights import has_own_head

_NAMED_TEMPLATES = "additional_chat_templates"
# The files of a model folder that are not weights, as glob patterns.
DESCRIPTION = (
    "config.json",
    "generation_config.json",
    "chat_template.jinja",
    f"{_NAMED_TEMPLATES}/*.jinja",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)
_TAG = re.compile(r"<[^<>\s]+>")
_TAGS = {f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")}
_TODAY = datetime.date(2024, 7, 26)  # as in Llama 3.1's template
_NOW = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_GIVEN = {"messages", "tools", "documents", "add_generation_prompt"}  # to every template


@dataclasses.dataclass(frozen=True)
class Model:
    arch: Architecture
    chat: Chat
    context_length: int
    files: dict[str, bytes]  # its `DESCRIPTION`, as it came
    origin: Origin | None = None  # of the weights under any adapters, unless a run made them
    compute: ComputeConfig = dataclasses.field(default_factory=ComputeConfig)

    @property
    def transformer(self) -> Transformer:
        return Transformer(self.arch, self.compute)

    @property
    def is_tiny(self) -> bool:
        return is_tiny(self.files)

    def reads_like(self, other: "Model") -> bool:
        """Whether a conversation is the same tokens to both."""
        messages = [{"role": role, "content": "a"} for role in ("system", "user", "assistant")]
        a, b = (
            (m.chat.tokenizer.get_vocab(), *m.chat.exchanges(messages, ())) for m in (self, other)
        )
        return a == b

    def with_adapters(self, rank: int, alpha: float | None) -> "Model":
        scale = alpha / rank if alpha and rank else 1.0
        arch = dataclasses.replace(self.arch, lora_rank=rank, lora_scale=scale)
        return dataclasses.replace(self, arch=arch)

    def write(self, folder: Path) -> None:
        folder.mkdir()
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def read_model(
    folder: Path, template_kwargs: Mapping[str, Any] | None = None, lender: Model | None = None
) -> Model:
    """Reads a model's description. If it has no chat template, it borrows that of `lender`."""
    if not (folder / "config.json").is_file():
        raise UserError(f"{folder} is not a model folder: it has no config.json")
    config = text_config(stored := read_json_object(folder / "config.json"))
    arch = read_architecture(config, str(folder))
    paths = [path for name in DESCRIPTION for path in sorted(folder.glob(name)) if path.is_file()]
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    if arch.tied_embeddings and has_own_head(folder, arch):
        # transformers does not tie these either.
        arch = dataclasses.replace(arch, tied_embeddings=False)
        config = config | {"tie_word_embeddings": False}
    if config != stored:
        files["config.json"] = json.dumps(config, indent=2).encode()
    if is_tiny(files) and not template_kwargs:
        chat = tiny_chat(files)
        _check_vocabulary(chat.tokenizer, arch.vocab_size, folder)
    else:
        tokenizer = _load_tokenizer(folder)
        _check_vocabulary(tokenizer.backend_tokenizer, arch.vocab_size, folder)
        templates = _templates(tokenizer)
        if not (templates or lender):
            raise UserError(
                f"{folder} has no chat template. Use an instruct model, or add chat_template.jinja."
            )
        if template_kwargs:
            templates = _with_defaults(templates, template_kwargs, tokenizer.special_tokens_map)
            files |= {_template_file(name): text.encode() for name, text in templates.items()}
        chat = _chat(tokenizer, templates, folder, config, arch.vocab_size, lender)
    return Model(arch, chat, context_length(config, arch), files)


def tiny_model(files: dict[str, bytes]) -> Model:
    config = json.loads(files["config.json"])
    arch = read_architecture(config, "the tiny policy")
    return Model(arch, tiny_chat(files), config["max_position_embeddings"], files)


def _load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # tokenizers raises plain Exceptions
        raise UserError(f"cannot load the tokenizer in {folder}: {describe(error)}") from None
    backend.no_truncation()
    backend.no_padding()
    return tokenizer


def _check_vocabulary(tokenizer: Tokenizer, embeddings: int, folder: Path) -> None:
    """Only added tokens may lack an embedding, as Gemma 3 1B's image token does."""
    size, added = tokenizer.get_vocab_size(), tokenizer.get_added_tokens_decoder()
    if any(token not in added for token in range(embeddings, size)):
        raise UserError(f"the tokenizer in {folder} has {size} tokens; the model {embeddings}")


def _templates(tokenizer: Any) -> dict[str, str]:
    """Returns the chat templates by name. transformers uses `tool_use` where there are tools."""
    given = tokenizer.chat_template or {}
    return dict(given) if isinstance(given, dict) else {"default": given}


def _template_file(name: str) -> str:
    """Returns where transformers reads a template from, in preference to the tokenizer's config."""
    if Path(name).name != name:
        raise UserError(f"the model has a chat template named {name!r}, which is no file's name")
    return "chat_template.jinja" if name == "default" else f"{_NAMED_TEMPLATES}/{name}.jinja"


def _with_defaults(
    templates: Mapping[str, str], values: Mapping[str, Any], special_tokens: Collection[str]
) -> dict[str, str]:
    """Written into the templates, they go wherever the model goes: to runs, servers and exports."""
    words = set(re.findall(r"[A-Za-z_]\w*", " ".join(templates.values())))
    words -= {*_GIVEN, *special_tokens}
    for name in values.keys() - words:
        raise UserError(
            f"policy.chat_template_kwargs: the model's chat template has no switch {name!r}. "
            + suggestion(name, [word for word in sorted(words) if "_" in word])
        )
    lines = "".join(
        f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}\n"
        for name, value in values.items()
    )
    return {name: lines + template for name, template in templates.items()}


def _phrases(source: str) -> list[str]:
    """Returns the strings that a template quotes."""
    try:
        tokens = list(jinja2.Environment().lex(source))
    except jinja2.TemplateError:  # rendering it will say what is wrong
        return []
    return sorted({text[1:-1] for _, kind, text in tokens if kind == "string"})


def _chat(
    tokenizer: Any,
    templates: Mapping[str, str],
    folder: Path,
    config: dict[str, Any],
    embeddings: int,
    lender: Model | None,
) -> Chat:
    source, backend = "".join(templates.values()), tokenizer.backend_tokenizer
    # With the real date, no run would repeat.
    tokenizer.chat_template = {
        name: _NOW.sub(lambda match: repr(_TODAY.strftime(match[2])), template)
        for name, template in templates.items()
    }

    def render(messages: list[Message], tools: Tools | None, prompt: bool) -> str:
        if lender and not templates:
            return lender.chat.template.text(messages, tools or (), prompt)
        offered = {"tools": tools, "xml_tools": tools}  # the second is SmolLM3's name for them
        text = tokenizer.apply_chat_template(
            messages, add_generation_prompt=prompt, tokenize=False, **offered
        )
        return str(text)

    added = (token for token in backend.get_added_tokens_decoder().values() if not token.special)
    tags = _TAGS | {t.content for t in added if _TAG.fullmatch(t.content) and t.content in source}
    generation = folder / "generation_config.json"
    configs = [config, read_json_object(generation) if generation.is_file() else {}]
    stop_ids = [tokenizer.eos_token_id]
    for ids in (own.get("eos_token_id") for own in configs):
        stop_ids += ids if isinstance(ids, list) else [ids]
    stop_ids = [i for i in stop_ids if isinstance(i, int)]
    return Chat(backend, render, stop_ids, tags, _phrases(source), embeddings)
