"""Lists the kernels of a compiled program, with the memory and the arithmetic that each takes."""

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

from turnax.experiments.studies.h100.hlo import Array, Computation, Instruction, Program

_VIEWS = "bitcast", "get-tuple-element", "tuple"
_FREE = *_VIEWS, "parameter", "constant", "after-all", "partition-id", "add-dependency"
_PARTIAL_READS = "slice", "dynamic-slice", "gather"
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}  # of the operations that are in place
_COLLECTIVES = "all-gather", "all-reduce", "all-to-all", "reduce-scatter", "collective-permute"


class Kernel(NamedTuple):
    name: str  # of the operation in JAX
    times: int  # that it runs
    reads: list[tuple[Array, int]]  # each operand, and how many of its bytes are read
    writes: int  # bytes
    flops: int = 0
    is_wait: bool = False  # for the host, which has to decide what runs next
    is_collective: bool = False
    stored: frozenset[Array] = frozenset()  # the operands that no kernel of its loop has computed

    @property
    def bytes(self) -> int:
        return sum(count for _, count in self.reads) + self.writes


def main_loop(program: Program) -> Computation:
    """Finds the body of the longest loop whose number of turns is not known beforehand."""
    loops = (x for x in program.entry.values() if x.opcode == "while" and _trips(x) is None)
    return max((program.called(loop, "body") for loop in loops), key=len)


def kernels(
    program: Program, computation: Computation, unknown_trips: int = 1, times: int = 1
) -> Iterator[Kernel]:
    """Goes into loops. One whose length is not known is taken to turn `unknown_trips` times."""
    for own in computation.values():
        name = own.attribute(r'op_name="([^"]*)"') or own.name
        if own.opcode == "while":
            trips = _trips(own)
            if trips is None:
                trips = unknown_trips
                yield Kernel(name, times * (trips + 1), [], 0, is_wait=True)
            yield from kernels(program, program.called(own, "body"), unknown_trips, times * trips)
        elif own.opcode == "conditional":
            yield Kernel(name, times, [], 0, is_wait=True)
        elif own.opcode == "call":
            yield from kernels(program, program.called(own, "to_apply"), unknown_trips, times)
        elif own.opcode == "async-start":
            yield from kernels(program, program.called(own), unknown_trips, times)
        elif own.opcode in ("fusion", "fusion-start"):
            yield _fusion(name, times, program.called(own))._replace(
                stored=_stored(own, computation)
            )
        elif own.opcode not in _FREE and not own.opcode.endswith("-done"):
            operands = [array for x in own.operands for array in computation[x].results]
            reads = [(array, array.bytes) for array in operands]
            is_collective = own.opcode.startswith(_COLLECTIVES)
            work = _written(own, computation), _flops(own, computation)
            yield Kernel(
                name,
                times,
                reads,
                *work,
                is_collective=is_collective,
                stored=_stored(own, computation),
            )


def _stored(own: Instruction, computation: Computation) -> frozenset[Array]:
    """Finds the operands that come from outside the loop's body, or from another device."""

    def is_stored(value: Instruction) -> bool:
        if value.opcode in _VIEWS:
            return is_stored(computation[value.operands[0]])
        return value.opcode == "parameter" or value.opcode.startswith((*_COLLECTIVES, "async"))

    operands = (computation[name] for name in own.operands)
    return frozenset(array for value in operands if is_stored(value) for array in value.results)


def _trips(loop: Instruction) -> int | None:
    count = loop.attribute(r'"known_trip_count":\{"n":"(\d+)"')
    return None if count is None else int(count)


def _fusion(name: str, times: int, fused: Computation) -> Kernel:
    parameters = (own for own in fused.values() if own.opcode == "parameter")
    reads = [(own.results[0], min(_read(own, fused), own.bytes)) for own in parameters]
    root = next(reversed(fused.values()))
    flops = sum(_flops(own, fused) for own in fused.values())
    return Kernel(name, times, reads, _written(root, fused), flops)


def _read(value: Instruction, fused: Computation) -> int:
    """Counts the bytes that a fusion reads of a value, which may be only a slice."""
    total = 0
    for user in (own for own in fused.values() if value.name in own.operands):
        is_first = user.operands[0] == value.name
        if user.opcode == "bitcast":
            total += _read(user, fused) or value.bytes * (user.name == next(reversed(fused)))
        elif is_first and user.opcode in _PARTIAL_READS:
            total += user.bytes
        elif not (is_first and user.opcode in _UPDATE_OPERAND):
            total += value.bytes
    return total


def _written(own: Instruction, computation: Computation) -> int:
    if own.opcode in _VIEWS:
        return sum(_written(computation[name], computation) for name in own.operands)
    if own.opcode in _UPDATE_OPERAND:
        return computation[own.operands[_UPDATE_OPERAND[own.opcode]]].bytes
    is_matmul = "gemm_backend_config" in own.attributes  # whose other result is a workspace
    return own.results[0].bytes if is_matmul else own.bytes


def _flops(own: Instruction, computation: Computation) -> int:
    summed = own.attribute(r'lhs_contracting_dimensions":(\[.*?\])')
    if summed is None:
        return 0
    left = computation[own.operands[0]].results[0]
    return 2 * own.results[0].size * math.prod(left.shape[int(x)] for x in json.loads(summed))
