"""Take a batch of threads through a kernel, in lockstep wherever they take the same path."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.devices.simulator import (
    clusters,
    collectives,
    floats,
    integers,
    memory_ops,
    tensor_cores,
)
from onnxopt.custom_ops.devices.simulator.opcodes import Handler, nothing
from onnxopt.custom_ops.devices.simulator.parser import Instruction, Module, parse
from onnxopt.custom_ops.devices.simulator.threads import Threads
from onnxopt.custom_ops.devices.simulator.values import (
    BOOL,
    Mask,
    SimulationError,
    Values,
    both,
    select,
)

_BRANCHES = ("bra", "bra.uni")
_JUMPS = (*_BRANCHES, "ret", "exit")
_BARRIERS = (*collectives.BARRIERS, clusters.WAIT)
_COLLECTIVES = ("bar", "shfl", "redux", "vote", "ldmatrix", "stmatrix", "mma", "wgmma")


@dataclass(frozen=True)
class BasicBlock:
    """Straight-line code. Only its first instruction can be a branch target or a barrier."""

    instructions: list[Instruction]
    handlers: list[Handler]
    dead: list[list[str]]  # for each instruction, the registers that nothing reads after it
    is_collective: bool
    end: int  # the index after its last instruction
    target: int | None  # the index to which its last instruction may branch


@dataclass(frozen=True)
class Program:
    """A kernel whose every instruction and operand is known."""

    module: Module
    basic_blocks: dict[int, BasicBlock]  # by the index of their first instruction, in order


@functools.cache
def _handler(opcode: str) -> Handler | None:
    if opcode in _JUMPS:
        return nothing
    modules = integers, floats, memory_ops, collectives, clusters, tensor_cores
    tables = (module.OPCODES for module in modules)
    return next(filter(None, (table.find(opcode) for table in tables)), None)


@functools.lru_cache(64)
def load(code: bytes) -> Program:
    """Read PTX. What the simulator does not know is an error, even where no thread would go."""
    module = parse(code)
    instructions = module.instructions
    starts = {0, len(instructions), *module.labels.values()}
    handlers = []
    first_use: dict[str, int] = {}
    last_use: dict[str, int] = {}
    for pc, instruction in enumerate(instructions):
        if not (handler := _handler(instruction.opcode)):
            raise SimulationError(f"{module.entry}: the simulator does not know `{instruction}`")
        handlers.append(handler)
        if instruction.opcode in _JUMPS:
            starts.add(pc + 1)
        elif instruction.opcode in _BARRIERS:
            starts.add(pc)
        if (instruction.opcode == clusters.WAIT) != (
            instructions[pc - 1].opcode == clusters.ARRIVE
        ):
            raise SimulationError(f"{module.entry}: the simulator knows no split cluster barrier")
        for name in instruction.names():
            first_use.setdefault(name, pc)
            last_use[name] = pc
    for name, pc in first_use.items():
        if not module.knows(name):
            raise SimulationError(
                f"{module.entry}: the simulator does not know {name:.40} in `{instructions[pc]}`"
            )

    # Dropping registers keeps the rest in the processor's cache. In a loop they may be read again.
    targets = [_target(module, instruction) for instruction in instructions]
    in_loop = [False] * len(instructions)
    for pc, target in enumerate(targets):
        if target is not None and target <= pc:
            in_loop[target : pc + 1] = [True] * (pc + 1 - target)
    dead: list[list[str]] = [[] for _ in instructions]
    for name, pc in last_use.items():
        if not in_loop[pc]:
            dead[pc].append(name)

    basic_blocks = {}
    for start, end in itertools.pairwise(sorted(starts)):
        own = instructions[start:end]
        is_collective = any(instruction.opcode.startswith(_COLLECTIVES) for instruction in own)
        basic_blocks[start] = BasicBlock(
            own, handlers[start:end], dead[start:end], is_collective, end, targets[end - 1]
        )
    return Program(module, basic_blocks)


def _target(module: Module, instruction: Instruction) -> int | None:
    if instruction.opcode not in _BRANCHES:
        return None
    if (label := instruction.text.strip()) not in module.labels:
        raise SimulationError(f"{module.entry}: `{instruction}` leads nowhere")
    return module.labels[label]


def run(program: Program, threads: Threads, max_iterations: int) -> None:
    """Run until every thread has returned, with at most `max_iterations` loop iterations."""
    for observer in threads.observers:
        observer.on_start(threads)
    waiting: dict[int, Values] = {0: np.ones((1, 1), BOOL)}  # the threads at each program counter
    iterations = 0
    with np.errstate(all="ignore"):
        while waiting:
            pc, here = _take_next(program, threads, waiting)
            basic_block = program.basic_blocks[pc]
            _run_basic_block(threads, pc, basic_block, here, is_alone=not waiting)
            last = basic_block.instructions[-1]
            if last.opcode not in _JUMPS:
                _send(waiting, basic_block.end, here)
                continue
            jumps = threads.get(last.guard or "1", BOOL)
            _send(waiting, basic_block.end, here & ~jumps)
            if basic_block.target is not None:
                _send(waiting, basic_block.target, here & jumps)
                iterations += basic_block.target <= pc
                if iterations > max_iterations:
                    raise SimulationError(f"a loop has not ended after {max_iterations} iterations")
    for observer in threads.observers:
        observer.on_end(threads)


def _send(waiting: dict[int, Values], pc: int, moving: Values) -> None:
    if moving.any():
        waiting[pc] = waiting[pc] | moving if pc in waiting else moving


def _take_next(
    program: Program, threads: Threads, waiting: dict[int, Values]
) -> tuple[int, Values]:
    """Remove and return threads that can go on. The earliest go first, so branches meet again."""
    if len(waiting) == 1:
        return waiting.popitem()
    for pc in sorted(waiting, key=lambda pc: (program.basic_blocks[pc].is_collective, pc)):
        here = waiting.pop(pc)
        if (opcode := program.basic_blocks[pc].instructions[0].opcode) not in _BARRIERS:
            return pc, here
        elsewhere = functools.reduce(np.logical_or, waiting.values())
        is_incomplete = elsewhere.any(axis=1, keepdims=True)
        if opcode == clusters.WAIT:
            cluster = threads.blocks // threads.cluster
            is_incomplete = np.isin(cluster, select(np.asarray(is_incomplete), cluster)[0])
        _send(waiting, pc, here & is_incomplete)
        if (ready := here & ~is_incomplete).any():
            return pc, ready
    raise SimulationError("the threads of a block wait at different barriers")


def _run_basic_block(
    threads: Threads, pc: int, basic_block: BasicBlock, here: Values, *, is_alone: bool
) -> None:
    everyone: Mask = None if here.all() else here
    threads.pc, threads.active = pc, everyone
    for observer in threads.observers:
        observer.on_basic_block(threads)
    registers = threads.registers
    for instruction, handler, dead in zip(
        basic_block.instructions, basic_block.handlers, basic_block.dead, strict=True
    ):
        try:
            if instruction.guard is None:
                _execute(threads, instruction, handler)
            elif (active := both(everyone, threads.get(instruction.guard, BOOL))).any():
                threads.active = None if active.all() else active
                _execute(threads, instruction, handler)
                threads.active = everyone
        except SimulationError as error:
            raise SimulationError(f"{error}, at `{instruction}`") from None
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise SimulationError(f"the operands of `{instruction}` do not fit: {error}") from error
        threads.pc += 1
        if is_alone and handler is not nothing:  # a branch's guard is still to be read
            for name in dead:
                registers.pop(name, None)


def _execute(threads: Threads, instruction: Instruction, handler: Handler) -> None:
    for observer in threads.observers:
        observer.on_instruction(threads, instruction)
    handler(threads, *instruction.operands)
