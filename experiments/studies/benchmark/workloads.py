"""The sizes of the benchmark's workloads. Peers read these too, so nothing here imports JAX."""

import dataclasses
from typing import Any

import numpy as np

from turnax.experiments.core.errors import UserError, suggestion

# As in a transformers `config.json`.
_SMOLLM2_135M = {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
_QWEN25_1_5B = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
_GRANITE_MOE = {  # a quarter of the layers of Granite 3.1 1B-A400M
    "model_type": "granitemoe",
    "vocab_size": 49_155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "attention_multiplier": 0.015625,
    "router_aux_loss_coef": 0.0,
    "tie_word_embeddings": True,
}
_TINY = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """One GRPO step on all the weights. Lengths are in tokens, and the same in every episode."""

    model: dict[str, Any]  # a Llama, unless it has a `model_type`
    tasks: int
    group_size: int = 8
    system: int = 0  # shared by all episodes
    prompt: int  # shared by a group
    turns: int
    turn_tokens: int
    reply: int  # between turns
    compiled: bool = False
    # Settings of turnax, chosen for two CPU cores, or for a 1.5B model a GPU.
    # They do not change the work.
    micro_batch_tokens: int
    cpu_devices: int = 1

    @property
    def episode_tokens(self) -> int:
        """After the system prompt."""
        return self.prompt + self.turns * self.turn_tokens + (self.turns - 1) * self.reply

    @property
    def words(self) -> int:
        """The vocabulary, less its three control tokens."""
        return int(self.model["vocab_size"]) - 3

    @property
    def system_prompt(self) -> str:
        # The template puts a token before and after the system prompt and each reply, and one after
        # the task's prompt.
        return random_text(self, np.random.default_rng(0), max(self.system - 2, 0))


_CHAT = Workload(
    model=_SMOLLM2_135M,
    tasks=2,
    prompt=40,
    turns=4,
    turn_tokens=24,
    reply=32,
    micro_batch_tokens=1600,
)
WORKLOADS = {
    "sop-135m": dataclasses.replace(_CHAT, system=600),
    "chat-135m": _CHAT,
    "chat-moe": dataclasses.replace(_CHAT, model=_GRANITE_MOE),
    "sop-1.5b": dataclasses.replace(
        _CHAT, model=_QWEN25_1_5B, system=600, tasks=16, micro_batch_tokens=4096
    ),
    "long-1.5b": Workload(
        model=_QWEN25_1_5B,
        tasks=16,
        prompt=256,
        turns=8,
        turn_tokens=256,
        reply=256,
        micro_batch_tokens=4096,
    ),
    "tiny-1024": Workload(
        model=_TINY,
        tasks=128,
        prompt=8,
        turns=8,
        turn_tokens=2,
        reply=6,
        compiled=True,
        micro_batch_tokens=264,
        cpu_devices=2,
    ),
}


def find_workload(name: str) -> Workload:
    if name not in WORKLOADS:
        raise UserError(f"unknown workload {name!r}. {suggestion(name, WORKLOADS)}")
    return WORKLOADS[name]


def word(token: int) -> str:
    """The shared prefix is found by rendering "a" and "Z", so those must differ."""
    return "aZ"[token] if token < 2 else str(token)


def random_text(workload: Workload, rng: np.random.Generator, tokens: int) -> str:
    return " ".join(map(word, rng.integers(workload.words, size=tokens)))


def random_reply(
    workload: Workload, rng: np.random.Generator, action: str
) -> tuple[np.random.Generator, str, float]:
    """The next generator, the reply and the reward, which all depend on what was said."""
    rng = np.random.default_rng([rng.integers(2**32), *action.encode()])
    return rng, random_text(workload, rng, workload.reply - 2), rng.random()
