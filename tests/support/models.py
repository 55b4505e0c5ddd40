"""Small model folders with random weights, and a plain transformer to compare with."""

import json
import types

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from turnax.algos.policy.architecture import Architecture, BlockSpec
from turnax.algos.policy.attention import AttentionSpec
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.generation import PassShape
from turnax.algos.policy.initialization import weight_shapes
from turnax.algos.policy.mlp import MLPSpec
from turnax.algos.policy.transformer import Transformer
from turnax.experiments.core.lazy import LazyArray
from turnax.experiments.models.hf_config import read_architecture
from turnax.experiments.models.weights import write_weights


def llama(vocab_size, width, mlp_width, layers, heads, kv_heads, head_dim, **attention):
    mixer = AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=head_dim, **attention)
    block = BlockSpec(mixer, MLPSpec(mlp_width))
    return Architecture(vocab_size=vocab_size, width=width, layers=layers, period=(block,))


SIZES = 50, 16, 24, 2, 4, 2, 4
ARCH = llama(*SIZES)
SMALL_TILES = ComputeConfig(tile=16)  # so that every loop over chunks runs more than once
MODEL = Transformer(ARCH, SMALL_TILES)

GEMMA = {"model_type": "gemma3_text", "head_dim": 4, "sliding_window": 7}
GEMMA |= {"layer_types": ["full_attention", "sliding_attention"], "query_pre_attn_scalar": 3}

# Has no place for tools, and puts a newline after the end-of-turn token.
PLAIN_TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<stop>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
# Knows tools, and takes the reasoning out of every turn but the last.
REASONING_TEMPLATE = (
    "{% if tools %}<start>tools\n{{ tools | tojson }}<stop>\n{% endif %}"
    "{% for m in messages %}<start>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<stop>\n{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def random_variables(arch, seed=0):
    """Nothing is left at 0 or 1, so that every weight matters."""
    rng = np.random.default_rng(seed)

    def draw(path, x):
        is_norm = "norm" in jax.tree_util.keystr(path)
        return (is_norm + 0.2 * rng.standard_normal(x.shape)).astype(np.float32)

    return jax.tree.map_with_path(draw, weight_shapes(arch))


def write_tokenizer(folder, template=PLAIN_TEMPLATE, pad="<stop>"):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<eof>", "<start>", "<stop>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["hello", "user", "assistant", "task", "more", "\n\n"], trainer)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<stop>", "pad_token": pad}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))


def write_model(folder, template=PLAIN_TEMPLATE, pad="<stop>", family=None, **changes):
    write_tokenizer(folder, template, pad)
    config = {
        "model_type": "llama",
        "vocab_size": 320,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "eos_token_id": [2, 0],
    }
    config |= family or {}
    arch = read_architecture(config, "test")
    write_weights(folder, arch, random_variables(arch))
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def logits(arch, variables, tokens, precision="float32"):
    """One sequence through turnax's own transformer."""
    model, variables = (
        Transformer(arch, ComputeConfig(precision)),
        jax.tree.map(np.asarray, variables),
    )
    return np.asarray(jax.jit(model.apply)(variables, np.asarray(tokens)[None])[0])


def plain_logits(arch, variables, tokens):
    """One sequence through a Llama, with none of the sharing, chunks or custom gradients."""
    variables = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, LazyArray) else x, variables)
    params, lora = variables["params"], variables.get("lora", {"layers": {}})["layers"]
    attention = arch.period[0].mixer
    n, d = len(tokens), attention.head_dim

    def norm(x, weight):
        return weight * x / jnp.sqrt((x**2).mean(-1, keepdims=True) + arch.norm_eps)

    def rope(x, theta):
        angles = np.arange(n)[:, None, None] * theta ** (-np.arange(0, d, 2) / d) if theta else 0
        z = (x[..., : d // 2] + 1j * x[..., d // 2 :]) * np.exp(1j * angles)
        return jnp.concatenate([z.real, z.imag], -1)

    x = jnp.asarray(params["embed_tokens"]["weight"])[tokens]
    for i in range(arch.layers):
        w = {name: module["weight"][i] for name, module in params["layers"].items()}
        for name, adapter in lora.items():
            w[name] = w[name] + arch.lora_scale * adapter["up"][i] @ adapter["down"][i]
        h = norm(x, w["input_layernorm"])
        q, k, v = ((h @ w[f"{name}_proj"].T).reshape(n, -1, d) for name in "qkv")
        kind = attention.layer_types[i % len(attention.layer_types)]
        seen = np.tri(n, dtype=bool) & ~np.tri(n, k=-(kind.window or n), dtype=bool)
        q, k = rope(q, kind.rope_theta), rope(k, kind.rope_theta)
        attended = jax.nn.dot_product_attention(q, k, v, mask=seen)
        x = x + attended.reshape(n, -1) @ w["o_proj"].T
        h = norm(x, w["post_attention_layernorm"])
        x = x + (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T
    head = params["embed_tokens" if arch.tied_embeddings else "lm_head"]["weight"]
    return norm(x, params["norm"]["weight"]) @ head.T


def plain_logp(arch, variables, prefix, tokens, temperature=1.0):
    """The log-prob of each of `[rows, T]` tokens, with the prefix repeated in every row."""

    def row(tokens):
        whole = jnp.concatenate([prefix, tokens])
        logp = jax.nn.log_softmax(plain_logits(arch, variables, whole) / temperature)
        return jnp.roll(logp, 1, 0)[jnp.arange(len(whole)), whole][len(prefix) :]

    return jax.vmap(row)(tokens)


def relative_error(actual, expected):
    a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (actual, expected))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


class ScriptedRunner:
    """In place of the model: goes on from a context with the tokens of `script(context)`."""

    may_draft = False

    def __init__(self, cache, script):
        self.cache, self.script, self.turns = cache, script, {}
        self.open = self.close = lambda *_: None
        self.shapes = types.SimpleNamespace(for_decoding=lambda *_: (PassShape(1, 1), 0, 0))

    def prefill(self, new):
        self.cache.allocate(new, 8)

    def generate(self, shape, x, sampling, until, stop_ids, drafts):
        """One token for each running row."""
        x = jax.tree.map(np.array, x)
        for row in np.flatnonzero(x.running):
            context = x.tokens[row, : x.cached[row] + 1].tolist()
            expected, tokens = self.turns.get(row, (None, None))
            tokens = tokens if context == expected else iter(self.script(context))
            x.cached[row] += 1
            token = x.tokens[row, x.cached[row]] = next(tokens)
            x.logp[row, x.cached[row]] = -1
            x.running[row] = token not in stop_ids and x.cached[row] < sampling.last[row]
            self.turns[row] = [*context, token], tokens
        return x
