"""Decide which operators run on the GPU, and group them into regions.

Regions meet fallback nodes only at tensors of the original. A tensor's level counts how often its
inputs have passed through fallback nodes. The operators of one level form a region, which therefore
has no cycle through a node outside it. A slice waits for the level of its first reader.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.attention_ops import BatchedMatMul
from onnxopt.custom_ops.ir.expressions import Scalar
from onnxopt.custom_ops.ir.ops import FusedOp, Region
from onnxopt.custom_ops.ir.sizes import symbol_name, symbols
from onnxopt.custom_ops.ir.tensor import FLOAT16, FLOAT32, INT8_TYPES, Tensor
from onnxopt.passes import float16
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.translation.translator import Translation

Item = TypeVar("Item")

_NOT_WORTH, _AT_THE_EDGE, _SHAPE, _CONSTANT, _SIBLING, _UNROUNDED = (
    Refusal(reason, Code.FOLLOWER)
    for reason in (
        "it would save less time on the GPU than its copies there and back cost",
        "it converts for a fallback node, and 8-bit tensors are cheaper to copy",
        "it computes a shape that is needed as a tensor",
        "it computes a constant, which ONNX Runtime does only once",
        "a fallback node needs another output of the same node",
        "a border here would round to float16 what ONNX Runtime keeps in float32",
    )
)


@dataclass(frozen=True)
class Partition:
    """The regions, in order, and the original's fallback nodes, by position, with reasons."""

    regions: list[Region]
    fallback: dict[int, Refusal]


def partition(translation: Translation) -> Partition:
    """Partition a translated graph."""
    return _Partitioner(translation).run()


def _post_order(roots: Iterable[Item], sources: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """Return all that `roots` depend on, and them, each after its sources."""
    order: list[Item] = []
    seen: set[Item] = set()
    stack: list[tuple[list[Item], Iterator[Item]]] = [([], iter(roots))]
    while stack:
        for item in stack[-1][1]:
            if item not in seen:
                seen.add(item)
                stack.append(([item], iter(sources(item))))
                break
        else:
            order += stack.pop()[0]
    return order


def _next_level(least: int, *, is_ours: bool) -> int:
    """Return the first level from `least` on that is even for us, or odd for a fallback."""
    is_even = least % 2 == 0
    return least if is_even == is_ours else least + 1


def _is_int8_matmul(op: FusedOp) -> bool:
    is_product = isinstance(op.anchor, anchors.Convolution | anchors.MatMul | BatchedMatMul)
    return is_product and op.inputs[0].dtype in INT8_TYPES


def _reader_type(op: FusedOp) -> str:
    """Return the ONNX operator as which `op` reads its inputs."""
    if op.role == "quantize":
        return "QuantizeLinear"
    return op.nodes[-1].op_type if op.nodes else ""


class _Partitioner:
    def __init__(self, translation: Translation) -> None:
        self.values, self.graph = translation.values, translation.values.graph
        self.index = self.graph.index
        self.refusals = dict(translation.refusals)
        self.position = {op: position for position, op in enumerate(translation.ops)}
        self.producers = {op.output: op for op in translation.ops}
        self.ours = {op.output.name: op for op in translation.ops if op.output.name}
        outputs = set(self.graph.outputs)
        # Each region dequantizes for itself, and so does a fallback node.
        self.copied = {
            op.output
            for op in translation.ops
            if not op.output.name or (op.role == "dequantize" and all(x.name for x in op.reads))
        }
        for name, op in list(self.ours.items()):
            is_entry = op.role == "quantize" and any(map(self._is_from_fallback_node, op.reads))
            # The original computes a duplicate from floats, which only the first's region has.
            is_entry |= op.role == "duplicate" and op.inputs[0].name not in self.ours
            if is_entry or (op.output in self.copied and name not in outputs):
                self._give_up(name, _AT_THE_EDGE)
        self.parts = {name: self._part(op) for name, op in self.ours.items()}

    def run(self) -> Partition:
        while True:
            live = _post_order(self.graph.outputs, self._sources)
            levels = self._levels(live)
            fallback = [self.index.producers[n] for n in live if self._falls_back(n)]
            siblings = [n for i in fallback for n in self.index.nodes[i].output if n in self.ours]
            if siblings:
                self._give_up_all(siblings, _SIBLING)
            elif unrounded := self._joined_in_float32(live, levels):
                self._give_up_all(unrounded, _UNROUNDED)
            elif any(map(self._does_work, fallback)) and (idle := self._not_worth_it(live, levels)):
                self._give_up_all(idle, _NOT_WORTH)
            else:
                return Partition(self._regions(live, levels), self._reasons(fallback))

    def _give_up_all(self, names: list[str], refusal: Refusal) -> None:
        for name in dict.fromkeys(names):
            self._give_up(name, refusal)

    def _give_up(self, name: str, refusal: Refusal) -> None:
        del self.ours[name]
        self.refusals[name] = refusal

    def _is_from_fallback_node(self, tensor: Tensor) -> bool:
        return tensor not in self.producers and tensor.name in self.index.producers

    def _falls_back(self, name: str) -> bool:
        return name not in self.ours and name in self.index.producers

    def _does_work(self, position: int) -> bool:
        return not self.graph.constants.are_all(self.index.nodes[position].output)

    def _part(self, op: FusedOp) -> tuple[list[FusedOp], list[Tensor]]:
        """Return the operators that must run where `op` does, and the tensors that they read."""

        def sources(tensor: Tensor) -> list[Tensor]:
            if tensor is not op.output and tensor not in self.copied:
                return []
            return [*self.producers[tensor].reads, *self.producers[tensor].shape_sources]

        *before, _ = _post_order([op.output], sources)
        inner = [self.producers[tensor] for tensor in before if tensor in self.copied]
        return [*inner, op], [x for x in before if x not in self.copied and x.data is None]

    def _sources(self, name: str) -> list[str]:
        if name in self.ours:
            return [tensor.name for tensor in self.parts[name][1]]
        return self.index.reads[self.index.producers[name]] if self._falls_back(name) else []

    def _levels(self, live: list[str]) -> dict[str, int]:
        levels: dict[str, int] = {}
        for name in live:
            latest = max((levels[source] for source in self._sources(name)), default=-1)
            levels[name] = _next_level(latest, is_ours=name in self.ours)
        first_read = {name: levels[name] for name in self.graph.outputs}
        for name in reversed(live):
            is_read_later = first_read[name] > levels[name] and first_read[name] % 2 == 0
            if is_read_later and self._is_cheaper_beside_its_reader(name):
                levels[name] = first_read[name]
            for source in self._sources(name):
                first_read[source] = min(first_read.get(source, levels[name]), levels[name])
        return levels

    def _is_cheaper_beside_its_reader(self, name: str) -> bool:
        """As a region's output, a slice needs a launch, and so does arithmetic on one."""
        while name in self.ours and len(sources := self._sources(name)) == 1:
            op = self.ours[name]
            if op.output.dtype != FLOAT32 or (op.anchor and not op.is_view):
                return False
            if isinstance(op.anchor, anchors.Slice):
                return True
            name = sources[0]
        return False

    def _not_worth_it(self, live: list[str], levels: dict[str, int]) -> list[str]:
        """Return our tensors that no path within a region joins to a Conv or MatMul."""
        neighbours: dict[str, list[str]] = {name: [] for name in live if name in self.ours}
        for name in neighbours:
            for source in self._sources(name):
                if levels[source] == levels[name]:
                    neighbours[name].append(source)
                    neighbours[source].append(name)
        anchor_ops = [name for name in neighbours if any(map(_is_int8_matmul, self.parts[name][0]))]
        worthy = set(_post_order(anchor_ops, neighbours.__getitem__))
        return [name for name in neighbours if name not in worthy]

    def _joined_in_float32(self, live: list[str], levels: dict[str, int]) -> list[str]:
        """Return our tensors that a path of unrounded float16 tensors joins to a border."""
        neighbours: dict[str, list[str]] = {name: [] for name in live}
        crossing = []
        for name in live:
            for source in self._unrounded_sources(name):
                neighbours[name].append(source)
                neighbours[source].append(name)
                if levels[source] != levels[name] and not self.ours.keys().isdisjoint(
                    (name, source)
                ):
                    crossing.append(name)
        return [n for n in _post_order(crossing, neighbours.__getitem__) if n in self.ours]

    def _unrounded_sources(self, name: str) -> Iterator[str]:
        """Yield the float16 tensors that ORT may keep in float32 on their way to `name`."""
        if name in self.ours:
            operators = self.parts[name][0]
            readers = [(x.name, _reader_type(op)) for op in operators for x in op.reads]
            readers = [(source, kind) for source, kind in readers if source in self._sources(name)]
        elif self._falls_back(name):
            kind = self.index.nodes[self.index.producers[name]].op_type
            readers = [(source, kind) for source in self._sources(name)]
        else:
            return
        for source, kind in readers:
            x = self.values.named.get(source)
            if x and x.dtype == FLOAT16 and not float16.is_rounded(self.index, source, kind):
                yield source

    def _regions(self, live: list[str], levels: dict[str, int]) -> list[Region]:
        members: dict[int, list[str]] = {}
        exposed = set(self.graph.outputs)
        for name in live:
            exposed.update(s for s in self._sources(name) if levels[s] != levels[name])
            if name in self.ours:
                members.setdefault(levels[name], []).append(name)
        return [self._region(members[level], exposed) for level in sorted(members)]

    def _region(self, names: list[str], exposed: set[str]) -> Region:
        members = sorted(
            {op for n in names for op in self.parts[n][0]}, key=self.position.__getitem__
        )
        made = {op.output for op in members}
        inputs = dict.fromkeys(x for n in names for x in self.parts[n][1] if x not in made)
        requirements = tuple(dict.fromkeys(r for op in members for r in op.requirements))
        # The plan reads each symbol off an input, so one that no input shows brings its origin.
        stages = [stage for op in members for stage in op.stages]
        scalars = [e.value for s in stages for e in s.expression.walk() if isinstance(e, Scalar)]
        used = symbols(
            *(size for tensor in (*inputs, *made) for size in tensor.shape),
            *(size for size in scalars if not isinstance(size, float)),
            *(requirement.slack for requirement in requirements),
            *(
                n
                for op in members
                if isinstance(op.anchor, anchors.Slice)
                for n in op.anchor.starts
            ),
        )
        shown = {symbol_name(size) for tensor in inputs for size in tensor.shape}
        while missing := sorted(name for name in used if name not in shown):
            origin = self.values.origins[missing[0]][0]
            inputs[origin] = None
            used |= symbols(*origin.shape)
            shown.update(map(symbol_name, origin.shape))
        outputs = tuple(self.ours[name].output for name in names if name in exposed)
        return Region(tuple(inputs), outputs, tuple(members), requirements)

    def _reasons(self, fallback: list[int]) -> dict[int, Refusal]:
        """A node inside a QDQ group, or one that computes a shape, inherits its reader's reason."""
        reasons: dict[int, Refusal] = {}
        inherited: dict[str, Refusal] = {}
        is_all_constant = self.graph.constants.are_all(self.graph.outputs)
        for position in reversed(dict.fromkeys(fallback)):
            outputs = [name for name in self.index.nodes[position].output if name]
            known = [r[name] for r in (self.refusals, inherited) for name in outputs if name in r]
            reason = known[0] if known else _SHAPE if self._does_work(position) else _CONSTANT
            if reason is _NOT_WORTH and outputs[0] in self.graph.constants.from_shapes:
                reason = _SHAPE
            for name in self.index.reads[position]:
                inherited.setdefault(name, _NOT_WORTH if reason is _AT_THE_EDGE else reason)
            if self._does_work(position) or reason.code is Code.MALFORMED or is_all_constant:
                reasons[position] = reason
        return dict(sorted(reasons.items()))
