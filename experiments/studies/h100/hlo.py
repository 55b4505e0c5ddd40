"""Reads the text of a program that XLA has compiled."""

import functools
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = 8 if self.dtype == "pred" else int(self.dtype.lstrip("bcfsu"))
        return self.size * bits // 8


class Instruction(NamedTuple):
    name: str
    opcode: str
    results: list[Array]
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    def attribute(self, pattern: str) -> str | None:
        """Returns the pattern's one group, if it is found."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else None


Computation = dict[str, Instruction]  # in order, so the last is its root


class Program:
    def __init__(self, text: str) -> None:
        found = _COMPUTATION.findall(text)
        self._bodies = {name: body for _, name, body in found}
        self.computation = functools.cache(self._read)
        self.entry = self.computation(next(name for is_entry, name, _ in found if is_entry))

    def called(self, instruction: Instruction, attribute: str = "calls") -> Computation:
        """Returns a fusion's computation, or the one that another attribute names."""
        name = instruction.attribute(rf"\b{attribute}=%([^\s,]+)")
        return self.computation(name) if name else {}

    def _read(self, name: str) -> Computation:
        instructions = map(_instruction, self._bodies[name].splitlines())
        return {instruction.name: instruction for instruction in instructions}


def _instruction(line: str) -> Instruction:
    found = _INSTRUCTION.match(line)
    assert found, line
    name, results, opcode, operands, attributes = found.groups()
    arrays = [
        Array(dtype, tuple(int(size) for size in sizes.split(",") if size))
        for dtype, sizes in _ARRAY.findall(results)
    ]
    return Instruction(name, opcode, arrays, re.findall(r"%([^\s,]+)", operands), attributes or "")
