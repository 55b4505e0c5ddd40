import json
import random

import pytest

from support.desk import desk
from turnax.envs import parse_turn
from turnax.envs.messages import FinalOutput, MessageError, read_message

A, B = '{"name": "f", "arguments": {"x": 1}}', '{"name": "g", "parameters": {"x": 2}}'
F, G = ("f", {"x": 1}), ("g", {"x": 2})
PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<final_output>", "</final_output>"]
PIECES += ["<|python_tag|>", "<|eom_id|>", '{"', '"', "\\", "{", "}", "[", "]", "\n", " ", ";", "é"]
PIECES += ["\ud800", "\0", ":", "NaN", "f.call(", 'x="', ")", A]


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"<think>{tagged(A)}</think>{tagged(B)}", tagged(A), "", [G]),
        (f"{tagged(A)}</think>\n\n{tagged(B)}", tagged(A), "", [G]),
        (f"<think>\n{A}\nand", f"{A}\nand", "", []),
        ("Use </think> to close it.", None, "Use </think> to close it.", []),
        ("hm</think>\n\nParis", "hm", "Paris", []),
        ('{"name": "Ada"}', None, '{"name": "Ada"}', []),
        (tagged('{"name": "h"}'), None, tagged('{"name": "h"}'), []),
        ('{"answer": "</think>"}', None, '{"answer": "</think>"}', []),
        (f"Look.\n{tagged(A)}\n{tagged(B)}", None, "Look.", [F, G]),
        (f"Look.\n{A}\n{B}", None, "Look.", [F, G]),
        (f"{A} is how to call it", None, f"{A} is how to call it", []),
        (
            f"<final_output>\n{A}\n</final_output>",
            None,
            f"<final_output>\n{A}\n</final_output>",
            [],
        ),
        (f'[TOOL_CALLS] [{A[:-1]}, "id": "a1"}}, {B}]', None, "", [F, G]),
        ('[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{"x": 2}', None, "", [F, G]),
        (f"<|python_tag|>{B}<|eom_id|>", None, "", [G]),
        (f"<|python_tag|>{A}; {B}<|eot_id|>", None, "", [F, G]),
        (f"[{A}, {B}]", None, "", [F, G]),
        ('<|python_tag|>f.call(q="a "b"", n="2")', None, "", [("f", {"q": 'a "b"', "n": "2"})]),
    ],
    ids=range(18),
)
def test_a_turn_is_split(text, reasoning, content, calls):
    turn = parse_turn(text, ["f", "g"])
    assert (turn.reasoning, turn.content) == (reasoning, content)
    assert [call[:2] for call in turn.calls] == calls


def test_any_text_is_parsed_and_any_string_survives_in_a_call_or_an_answer():
    rng = random.Random(0)
    for _ in range(3000):
        noise = "".join(rng.choices(PIECES, k=rng.randrange(12)))
        assert isinstance(parse_turn(noise).content, str)
        call = json.dumps({"name": "f", "arguments": {"x": noise}}, ensure_ascii=False)
        start = rng.choice(["", "<think>hm</think>", "hm</think>\n"])
        for written in (call, tagged(call), f"<|python_tag|>{call}<|eom_id|>"):
            assert read_message(start + written) == ("f", {"x": noise}, "")
        body = json.dumps({"x": noise}, ensure_ascii=False)
        assert read_message(f"{start}<final_output>{body}</final_output>") == FinalOutput(body, "")


@pytest.mark.parametrize("piece", [*PIECES[:-1], '{"a":\n', "<tool_call>[", '\n{"a": "'], ids=ascii)
def test_a_long_run_of_one_piece_is_malformed_and_no_burden(piece):
    with pytest.raises(MessageError):
        read_message(piece * 50_000)


def test_the_kit_pays_the_same_without_the_opening_tag():
    def reward(start):
        env = desk()
        env.reset(seed=0, options={"task": 0, "split": "train"})
        total, is_over = 0, False
        while not is_over:
            _, paid, is_over, _, _ = env.step(start + env.demonstrators["expert"](None))
            total += paid
        return total

    assert reward("hm</think>\n\n") == reward("<think>hm</think>") == reward("") > 0
