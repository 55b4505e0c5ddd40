"""Small chat templates that behave as those of well-known model families do."""

from tokenizers import AddedToken, Tokenizer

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


def write_family(folder, name, **changes):
    """A model folder whose tokenizer has a token for each tag, as Qwen's and Llama's have."""
    write_model(folder, TEMPLATES[name], max_position_embeddings=2048, **changes)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in [*TAGS, "<Speaker>"]])
    tokenizer.add_special_tokens(["<|python_tag|>", "<|eom_id|>", "[TOOL_CALLS]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
