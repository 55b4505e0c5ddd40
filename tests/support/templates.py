"""Small chat templates that behave as those of well-known model families do."""

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from support.models import PLAIN_TEMPLATE, write_model

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

_SCHEMAS = "{% if tools %}<start>tools\n{{ tools | tojson }}<stop>\n{% endif %}"
_TAGGED_TURNS = """{% for m in messages %}<start>{{ m.role }}
{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>{% else %}TEXT{% endif %}
{% for call in m.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<stop>
{% endfor %}"""
# The last turn always has a reasoning block, and the others lose theirs.
_REASONED = """{% set parts = m.content.split('</think>') %}
{% if m.role != 'assistant' %}{{ m.content }}{% else %}{% if loop.last %}<think>
{{ parts[0].replace('<think>', '').strip() if parts[1:] else '' }}
</think>

{% endif %}{{ parts[-1].lstrip() }}{% endif %}"""
_QWEN3 = _SCHEMAS + _TAGGED_TURNS.replace("TEXT", _REASONED)
_PROMPT = "{% if add_generation_prompt %}<start>assistant\nREST{% endif %}"

TEMPLATES = {
    "smollm2": PLAIN_TEMPLATE,
    "qwen2.5": _SCHEMAS
    + _TAGGED_TURNS.replace("TEXT", "{{ m.content }}")
    + _PROMPT.replace("REST", ""),
    "qwen3": _QWEN3
    + _PROMPT.replace(
        "REST", "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    ),
    "qwen3-thinking": _QWEN3 + _PROMPT.replace("REST", "<think>\n"),
    # It has no place for tools, and takes the reasoning out of every turn.
    "r1-distill": """{% for m in messages %}{% if m.role == 'assistant' %}<start>assistant
{{ m.content.split('</think>')[-1] }}<stop>{% else %}<Speaker>{{ m.content }}{% endif %}
{% endfor %}"""
    + _PROMPT.replace("REST", "<think>\n"),
    # The schemas open the first user turn. A turn holds its text or else one call.
    "llama3": """{% for m in messages %}<start>{{ m.role }}
{% if tools and m is sameas (messages | selectattr('role', 'eq', 'user') | first) %}
You can call these: {{ tools | tojson }}

{% endif %}{% if m.tool_calls is not defined %}{{ m.content | trim }}{% elif m.tool_calls[1:] %}
{{ raise_exception('one call at a time') }}{% else %}{% set f = m.tool_calls[0].function %}
{{ {'name': f.name, 'parameters': f.arguments} | tojson }}{% endif %}<stop>{% endfor %}"""
    + _PROMPT.replace("REST", ""),
    # The user and the model must take turns, and the system prompt opens the user's first.
    "gemma3": """{% set own = messages | rejectattr('role', 'eq', 'system') | list %}
{% for m in own %}{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('turns') }}
{% endif %}<start>{{ m.role }}
{% if loop.first and own != messages %}{{ messages[0].content }}

{% endif %}{{ m.content | trim }}<stop>{% endfor %}"""
    + _PROMPT.replace("REST", ""),
    # It shows the date, has its own name for the tools, and leaves calls to the content.
    "smollm3": """<start>system
{{ strftime_now('%d %B %Y') }}{% if xml_tools %} <tool_call> {{ xml_tools }}{% endif %}<stop>
"""
    + PLAIN_TEMPLATE,
    # A turn holds its text or else a list of calls, and each call and result needs an id.
    "mistral": _SCHEMAS
    + """{% for m in messages %}<start>{{ m.role }}
{% if m.tool_calls %}[TOOL_CALLS][{% for call in m.tool_calls %}
{{ dict(call.function, id=call.id[8] * 9) | tojson }}{{ ']' if loop.last else ', ' }}{% endfor %}
{% else %}{{ m.content }}{{ m.tool_call_id[8] if m.role == 'tool' }}{% endif %}<stop>{% endfor %}"""
    + _PROMPT.replace("REST", ""),
}


# Kept apart, since a call's arguments need their schema, or the calls of a turn are one list.
_XML_CALL = """<function={{ call.function.name }}>
{% for key, x in call.function.arguments.items() %}<parameter={{ key }}>
{{ x | tojson if x is mapping or (x is sequence and x is not string) else x }}
</parameter>
{% endfor %}</function>"""
OTHER_CALLS = {
    "qwen3.5": "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}"
    + "{% endfor %}"
    + TEMPLATES["qwen3-thinking"].replace("{{ call.function | tojson }}", _XML_CALL),
    "granite3": "{% if tools %}<start>Use <|tool_call|>: {{ tools | tojson }}<stop>{% endif %}"
    + PLAIN_TEMPLATE,
}


def write_family(folder, name, **changes):
    """A model folder whose tokenizer has a token for each tag, as Qwen's and Llama's have."""
    write_model(folder, (TEMPLATES | OTHER_CALLS)[name], max_position_embeddings=2048, **changes)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in [*TAGS, "<Speaker>"]])
    tokenizer.add_special_tokens(["<|python_tag|>", "<|eom_id|>", "[TOOL_CALLS]", "<|tool_call|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


_TURN = "<start>{{ m.role }}\nOPEN{{ m.content }}CALLS<stop>\n"
_CALLS = (
    "{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
)


def _chatml(setup="", opens="", turn=_TURN, schemas=_SCHEMAS):
    """`opens` begins each of the assistant's turns, and the generation prompt."""
    own = "{% if m.role == 'assistant' %}" + opens + "{% endif %}"
    turn = turn.replace("OPEN", own).replace("CALLS", _CALLS)
    turns = "{% for m in messages %}" + turn + "{% endfor %}"
    return setup + schemas + turns + _PROMPT.replace("REST", opens)


_EMPTY = "{% if quiet %}<think>\n\n</think>\n{% endif %}"
# These show every turn as it was sampled, so a conversation's tokens must be exactly theirs.
FAITHFUL_TEMPLATES = {
    "plain": _chatml(),
    "a switch in the system prompt": _chatml(
        "{% set quiet = messages[0].role == 'system' and '/no_think' in messages[0].content %}",
        _EMPTY,
    ),
    "a switch in the question": _chatml(
        "{% set question = messages | selectattr('role', 'eq', 'user') | first %}"
        "{% set quiet = '/no_think' in question.content %}",
        _EMPTY,
    ),
    "tools switch reasoning off": _chatml("{% set quiet = tools %}", _EMPTY),
    "the system prompt in every user turn": _chatml(
        turn=_TURN.replace(
            "OPEN",
            "{% if m.role == 'user' and messages[0].role == 'system' %}"
            "{{ messages[0].content }}: {% endif %}",
        )
    ),
    "numbered turns": _chatml(
        turn=_TURN.replace("OPEN", "{% if m.role != 'assistant' %}{{ loop.index }}. {% endif %}")
    ),
    "named results": _chatml(turn=_TURN.replace("OPEN", "{{ m.name ~ ': ' if m.name }}")),
    "named": [
        {"name": "default", "template": _chatml(schemas="").replace(_CALLS, "")},
        {
            "name": "tool_use",
            "template": _chatml().replace("<stop>\n", "<eof>").replace("<start>", "<start>#"),
        },
    ],
    # As in Llama 2's, the markers are ordinary text, with spaces around a turn.
    "brackets": _SCHEMAS
    + "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }}"
    + _CALLS
    + " <stop>{% else %}<start>[{{ m.role }}] {{ m.content }} [/]{% endif %}{% endfor %}",
}
TOKENIZERS = [
    "bytes",
    "first",
    "always",
    "prepend",
    "unigram",
    "first, stripping",
    "bytes, stripping",
]
WORDS = ["hello", "more", "user", "assistant", "the", "task"]


def small_tokenizer(kind):
    """Byte-level pairs, or SentencePiece's with one of its ways to put a space before a text."""
    kind, _, strips = kind.partition(", ")
    controls = ["<eof>", "<start>", "<stop>"]
    space = "Ġ" if kind == "bytes" else "▁"
    if kind == "bytes":
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    else:
        alphabet = [space, *map(chr, range(33, 127)), *(f"<0x{i:02X}>" for i in range(256))]
    words = [*WORDS, *(space + word for word in WORDS)]
    merges = list(dict.fromkeys((w[:i], w[i]) for w in words[::-1] for i in range(1, len(w))))
    vocabulary = [*controls, "<unk>", *alphabet, *map("".join, merges)]
    if kind == "unigram":
        model = models.Unigram([(word, -1.0) for word in vocabulary], 3, byte_fallback=True)
    else:
        model = models.BPE({w: i for i, w in enumerate(vocabulary)}, merges, byte_fallback=True)
    tokenizer = Tokenizer(model)
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        if kind == "prepend":
            steps = [normalizers.Prepend(space), normalizers.Replace(" ", space)]
            tokenizer.normalizer = normalizers.Sequence(steps)
        else:
            scheme = "first" if kind == "first" else "always"
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(space, scheme, split=False)
        steps = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    tokenizer.add_special_tokens(
        [
            AddedToken("<eof>"),
            AddedToken("<start>", lstrip=bool(strips)),
            AddedToken("<stop>", rstrip=bool(strips)),
        ]
    )
    return tokenizer


def write_with_tokenizer(folder, template, tokenizer, **changes):
    write_model(
        folder, template, family={"vocab_size": 512}, max_position_embeddings=4096, **changes
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
