"""Take a batch of threads through a kernel, in lockstep wherever they take the same path."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.devices.simulator import collectives, floats, integers, products, transfers
from onnxopt.custom_ops.devices.simulator.forms import Meaning, nothing
from onnxopt.custom_ops.devices.simulator.syntax import Instruction, Module, parse
from onnxopt.custom_ops.devices.simulator.threads import Threads
from onnxopt.custom_ops.devices.simulator.values import BOOL, Mask, SimulationError, Values, both

_BRANCHES = ("bra", "bra.uni")
_JUMPS = (*_BRANCHES, "ret", "exit")
_NEEDS_COMPANY = ("bar", "shfl", "redux", "vote", "ldmatrix", "stmatrix", "mma", "wgmma")


@dataclass(frozen=True)
class Stretch:
    """Instructions that run one after another. Only the first is jumped to, or is a barrier."""

    instructions: list[Instruction]
    meanings: list[Meaning]
    dead: list[list[str]]  # for each instruction, the registers that nothing reads after it
    needs_company: bool
    end: int  # the place after its last instruction
    target: int | None  # the place to which its last instruction may branch


@dataclass(frozen=True)
class Program:
    """A kernel whose every instruction and operand is known."""

    module: Module
    stretches: dict[int, Stretch]  # by the place of their first instruction, in order


@functools.cache
def _meaning(opcode: str) -> Meaning | None:
    if opcode in _JUMPS:
        return nothing
    tables = (module.FORMS for module in (integers, floats, transfers, collectives, products))
    return next(filter(None, (table.find(opcode) for table in tables)), None)


@functools.lru_cache(64)
def load(code: bytes) -> Program:
    """Read PTX. What the simulator does not know is an error, even where no thread would go."""
    module = parse(code)
    instructions = module.instructions
    starts = {0, len(instructions), *module.labels.values()}
    meanings = []
    first_use: dict[str, int] = {}
    last_use: dict[str, int] = {}
    for place, instruction in enumerate(instructions):
        if not (meaning := _meaning(instruction.opcode)):
            raise SimulationError(f"{module.entry}: the simulator does not know `{instruction}`")
        meanings.append(meaning)
        if instruction.opcode in _JUMPS:
            starts.add(place + 1)
        elif instruction.opcode in collectives.BARRIERS:
            starts.add(place)
        for name in instruction.names():
            first_use.setdefault(name, place)
            last_use[name] = place
    for name, place in first_use.items():
        if not module.knows(name):
            raise SimulationError(
                f"{module.entry}: the simulator does not know {name:.40} in `{instructions[place]}`"
            )

    # Dropping registers keeps the rest in the processor's cache. In a loop they may be read again.
    targets = [_target(module, instruction) for instruction in instructions]
    in_loop = [False] * len(instructions)
    for place, target in enumerate(targets):
        if target is not None and target <= place:
            in_loop[target : place + 1] = [True] * (place + 1 - target)
    dead: list[list[str]] = [[] for _ in instructions]
    for name, place in last_use.items():
        if not in_loop[place]:
            dead[place].append(name)

    stretches = {}
    for start, end in itertools.pairwise(sorted(starts)):
        own = instructions[start:end]
        needs_company = any(instruction.opcode.startswith(_NEEDS_COMPANY) for instruction in own)
        stretches[start] = Stretch(
            own, meanings[start:end], dead[start:end], needs_company, end, targets[end - 1]
        )
    return Program(module, stretches)


def _target(module: Module, instruction: Instruction) -> int | None:
    if instruction.opcode not in _BRANCHES:
        return None
    if (label := instruction.text.strip()) not in module.labels:
        raise SimulationError(f"{module.entry}: `{instruction}` leads nowhere")
    return module.labels[label]


def run(program: Program, threads: Threads, most_turns: int) -> None:
    """Run until every thread has returned, with at most `most_turns` turns of loops."""
    for observer in threads.observers:
        observer.on_start(threads)
    waiting: dict[int, Values] = {0: np.ones((1, 1), BOOL)}  # the threads at each place
    turns = 0
    with np.errstate(all="ignore"):
        while waiting:
            place, here = _take_next(program, waiting)
            stretch = program.stretches[place]
            _run_stretch(threads, place, stretch, here, is_alone=not waiting)
            last = stretch.instructions[-1]
            if last.opcode not in _JUMPS:
                _send(waiting, stretch.end, here)
                continue
            jumps = threads.get(last.guard or "1", BOOL)
            _send(waiting, stretch.end, here & ~jumps)
            if stretch.target is not None:
                _send(waiting, stretch.target, here & jumps)
                turns += stretch.target <= place
                if turns > most_turns:
                    raise SimulationError(f"a loop has not ended after {most_turns} turns")
    for observer in threads.observers:
        observer.on_end(threads)


def _send(waiting: dict[int, Values], place: int, moving: Values) -> None:
    if moving.any():
        waiting[place] = waiting[place] | moving if place in waiting else moving


def _take_next(program: Program, waiting: dict[int, Values]) -> tuple[int, Values]:
    """Remove and return threads that can go on. The earliest go first, so branches meet again."""
    if len(waiting) == 1:
        return waiting.popitem()
    for place in sorted(waiting, key=lambda place: (program.stretches[place].needs_company, place)):
        here = waiting.pop(place)
        if program.stretches[place].instructions[0].opcode not in collectives.BARRIERS:
            return place, here
        elsewhere = functools.reduce(np.logical_or, waiting.values())
        is_incomplete = elsewhere.any(axis=1, keepdims=True)
        _send(waiting, place, here & is_incomplete)
        if (ready := here & ~is_incomplete).any():
            return place, ready
    raise SimulationError("the threads of a block wait at different barriers")


def _run_stretch(
    threads: Threads, place: int, stretch: Stretch, here: Values, *, is_alone: bool
) -> None:
    everyone: Mask = None if here.all() else here
    threads.place, threads.active = place, everyone
    for observer in threads.observers:
        observer.on_stretch(threads)
    registers = threads.registers
    for instruction, meaning, dead in zip(
        stretch.instructions, stretch.meanings, stretch.dead, strict=True
    ):
        try:
            if instruction.guard is None:
                meaning(threads, *instruction.operands)
            elif (active := both(everyone, threads.get(instruction.guard, BOOL))).any():
                threads.active = None if active.all() else active
                meaning(threads, *instruction.operands)
                threads.active = everyone
        except SimulationError as error:
            raise SimulationError(f"{error}, at `{instruction}`") from None
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise SimulationError(f"the operands of `{instruction}` do not fit: {error}") from error
        threads.place += 1
        if is_alone and meaning is not nothing:  # a branch's guard is still to be read
            for name in dead:
                registers.pop(name, None)
