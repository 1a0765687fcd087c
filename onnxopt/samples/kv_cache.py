"""Find a decoder's KV cache from its structure, and the input shapes of one step.

A fused operator has inputs for the cache. Decomposed, attention weighs values of which one part is
an input of the model, and the whole an output. Nothing in a file has to say that the mask is as
long as the cached and the new tokens together, and axis names cannot be trusted to.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx

from onnxopt.models import tracing
from onnxopt.models.graph_index import GraphIndex
from onnxopt.samples.declared import declared_shape, required_inputs

Axis = tuple[str, int]
"""An input, and one of its axes."""
Declared = Sequence[int | str]
"""A shape, with a name for each dynamic axis."""

_MICROSOFT = "com.microsoft"
# For each fused operator, the inputs that bring a cache and the outputs that return one.
_FUSED: dict[tuple[str, str], tuple[slice, slice]] = {
    ("", "Attention"): (slice(4, 6), slice(1, 3)),
    (_MICROSOFT, "Attention"): (slice(4, 5), slice(1, 2)),
    (_MICROSOFT, "QAttention"): (slice(8, 9), slice(1, 2)),
    (_MICROSOFT, "MultiHeadAttention"): (slice(6, 8), slice(1, 3)),
    (_MICROSOFT, "GroupQueryAttention"): (slice(3, 5), slice(1, 3)),
}
_IN_PLACE = frozenset({"ScatterElements", "ScatterND", "TensorScatter"})
_APPENDING = _IN_PLACE | {"Concat", "QLinearConcat"}
# These hand on the elements of their inputs, at most scaled, or in another place or type.
_HANDING_ON = (
    _APPENDING
    | tracing.MOVEMENT
    | {"Cast", "DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear", "Where"}
)


class Role(enum.Enum):
    """What an axis counts."""

    BATCH = enum.auto()
    PAST = enum.auto()  # the cached tokens
    NEW = enum.auto()  # the tokens of this step
    TOTAL = enum.auto()  # both


# Integer inputs that hold a number of tokens, by their reader: that number, and what is added.
_LENGTHS = {
    ("TensorScatter", 2): (Role.PAST, 0),
    ("Attention", 6): (Role.TOTAL, 0),
    ("GroupQueryAttention", 5): (Role.TOTAL, -1),
    ("GroupQueryAttention", 6): (Role.TOTAL, 0),
}


@dataclass(frozen=True)
class KvCache:
    """A decoder's cache, and the axes of the inputs whose sizes must fit it."""

    inputs: tuple[str, ...]  # with the keys and values of an encoder's output, which do not grow
    outputs: tuple[str, ...]
    presents: frozenset[str]  # what a node makes by appending to an input
    roles: Mapping[Axis, Role]
    fixed: Mapping[Role, int]  # the sizes that the model declares
    lengths: Mapping[str, tuple[Role, int]]  # see _LENGTHS

    def step(
        self, given: Mapping[str, Sequence[int]], *, batch: int = 1, total: int = 1, new: int = 1
    ) -> dict[Role, int]:
        """Return sizes that fit together. The model's and `given` shapes overrule the numbers."""
        known = dict(self.fixed)
        for (name, axis), role in self.roles.items():
            if axis < len(given.get(name, ())):
                known.setdefault(role, given[name][axis])
        total = known.get(Role.TOTAL, total)
        if Role.PAST in known and Role.TOTAL in known:
            new = max(total - known[Role.PAST], 0)
        new = known.get(Role.NEW, new if Role.PAST in known else min(new, total))
        past = known.get(Role.PAST, max(total - new, 0))
        return {Role.BATCH: batch, Role.PAST: past, Role.NEW: new, Role.TOTAL: past + new} | known

    def sizes(self, step: Mapping[Role, int]) -> dict[Axis, int]:
        """Return the size of each axis that has a role."""
        return {axis: step[role] for axis, role in self.roles.items()}


def find_kv_cache(index: GraphIndex) -> KvCache | None:
    """Return the cache of a model that takes the keys and values of earlier tokens."""
    inputs = {value.name: value for value in required_inputs(index.model)}
    shapes = {name: declared_shape(value) or [] for name, value in inputs.items()}
    candidates = {name for name, shape in shapes.items() if len(shape) >= 3}
    if not candidates or len(inputs) < 2:
        return None
    outputs = [value.name for value in index.model.proto.graph.output]
    nodes = [index.nodes[position] for position in index.between((), outputs)]
    returned = _origins(index, outputs)
    # For each node that extends some inputs, by its first output, those inputs.
    pasts = {
        node.output[0]: past
        for node in nodes
        if node.op_type not in _APPENDING or node.output[0] in returned
        if (past := candidates & _origins(index, _past_operands(node)))
    }
    first = next((node for node in nodes if pasts and _attends_to(index, node, pasts)), None)
    if first is None:
        return None
    growing = {name for past in pasts.values() for name in past}
    # The first layer's self-attention reads the tokens and their mask, and nothing of an encoder.
    own = _upstream(index, first.output[:1], lambda op_type: op_type not in ("Shape", "Size"))
    lengths = {
        name: _LENGTHS[node.op_type, position]
        for node in nodes
        for position, name in enumerate(node.input)
        if name in inputs and (node.op_type, position) in _LENGTHS
    }
    # A streaming model's convolutions make its tokens from some other number of frames.
    has_frames = any("Conv" in node.op_type for node in _producers(index, own))
    roles: dict[Axis, Role] = {}
    for name, value in inputs.items():
        is_frames = has_frames and _is_float(value)
        if (name in own or is_position(value)) and not (is_frames or name in {*growing, *lengths}):
            roles |= _token_roles(value, shapes[name])
    weighed = _origins(index, first.input) | {first.output[0]}
    for node in _producers(index, pasts):
        for name in sorted(pasts[node.output[0]]):
            found = _cache_roles(index, node, name, shapes[name])
            # A state of another kind, such as a convolution's, has a static length of its own.
            is_keys = node.output[0] in weighed
            roles |= found if is_keys else _dynamic(found, shapes)
    presents = {name for node in _producers(index, pasts) for name in _presents(node)}
    cross = {name for name in candidates - own if len(shapes[name]) == 4}
    return KvCache(
        inputs=tuple(name for name in inputs if name in growing | cross),
        outputs=tuple(name for name in outputs if presents & _origins(index, [name])),
        presents=frozenset(presents),
        roles=_dynamic(roles, shapes),
        fixed=_fixed(roles, shapes),
        lengths=lengths,
    )


def is_position(value: onnx.ValueInfoProto) -> bool:
    """Tell whether an input numbers the new tokens, as `position_ids` and `cache_position` do."""
    return "position" in value.name.lower() and not _is_float(value)


def _is_float(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


def _dynamic(roles: Mapping[Axis, Role], shapes: Mapping[str, Declared]) -> dict[Axis, Role]:
    return {
        (x, axis): role for (x, axis), role in roles.items() if isinstance(shapes[x][axis], str)
    }


def _fixed(roles: Mapping[Axis, Role], shapes: Mapping[str, Declared]) -> dict[Role, int]:
    """Return the static sizes. A 1 may be broadcast, unless no axis of its role has another."""
    sizes: dict[Role, set[int | str]] = {}
    for (name, axis), role in roles.items():
        sizes.setdefault(role, set()).add(shapes[name][axis])
    return {
        role: size
        for role, found in sizes.items()
        for size in found - {1} or found
        if isinstance(size, int)
    }


def _cache_roles(
    index: GraphIndex, node: onnx.NodeProto, name: str, shape: Declared
) -> dict[Axis, Role]:
    """Return the axis of an input along which a node extends it, and that of its batch."""
    dynamic = [axis for axis, dim in enumerate(shape) if isinstance(dim, str)]
    path = _producers(index, _origins(index, _past_operands(node)))
    if any(x.op_type in tracing.MOVEMENT - {"Identity"} and name in x.input for x in path):
        tokens = dynamic[-1] if dynamic[1:] else len(shape) - 2  # as in a stack of all layers'
    else:
        tokens = tracing.attribute(node, "axis", -2) % len(shape)
    batch = [axis for axis in dynamic if axis != tokens][:1]
    length = Role.TOTAL if node.op_type in _IN_PLACE else Role.PAST
    return {(name, axis): Role.BATCH for axis in batch} | {(name, tokens): length}


def _token_roles(value: onnx.ValueInfoProto, shape: Declared) -> dict[Axis, Role]:
    """Ids end in their tokens, embeddings in their channels, and a mask in its keys."""
    name, rank = value.name, len(shape)
    if is_position(value) and rank:
        from_the_end = [Role.NEW]
    elif rank < 2:
        return {}
    elif "mask" in name.lower() or "bias" in name.lower():
        from_the_end = [Role.TOTAL, Role.NEW] if rank > 2 else [Role.TOTAL]
    elif rank == 2 and not _is_float(value):
        from_the_end = [Role.NEW]
    else:
        return {(name, 0): Role.BATCH, (name, rank - 2): Role.NEW} if rank > 2 else {}
    roles = {(name, 0): Role.BATCH} if isinstance(shape[0], str) else {}
    return roles | {(name, rank - 1 - i): role for i, role in enumerate(from_the_end)}


def _past_operands(node: onnx.NodeProto) -> Sequence[str]:
    if node.op_type == "QLinearConcat":
        return list(node.input[2:3])
    return list(node.input[slice(1) if node.op_type in _APPENDING else _fused_cache(node)[0]])


def _presents(node: onnx.NodeProto) -> Sequence[str]:
    return list(node.output[slice(1) if node.op_type in _APPENDING else _fused_cache(node)[1]])


def _fused_cache(node: onnx.NodeProto) -> tuple[slice, slice]:
    key = ("" if node.domain == "ai.onnx" else node.domain, node.op_type)
    return _FUSED.get(key, (slice(0), slice(0)))


def _attends_to(index: GraphIndex, node: onnx.NodeProto, pasts: Mapping[str, object]) -> bool:
    """Tell whether a node weighs values that one of the nodes in `pasts` has appended to."""
    if node.op_type.endswith("Attention"):
        return node.output[0] in pasts or not _origins(index, node.input[2:3]).isdisjoint(pasts)
    if "MatMul" not in node.op_type and node.op_type != "Einsum":
        return False
    weights = _producers(index, _origins(index, node.input[:1]))
    has_softmax = any(producer.op_type.endswith("Softmax") for producer in weights)
    return has_softmax and not _origins(index, node.input[1:]).isdisjoint(pasts)


def _producers(index: GraphIndex, names: Iterable[str]) -> list[onnx.NodeProto]:
    return [index.nodes[index.producers[name]] for name in names if name in index.producers]


def _origins(index: GraphIndex, names: Iterable[str]) -> set[str]:
    """Return these tensors, and all whose elements are handed on to them."""
    return _upstream(index, names, lambda op_type: op_type in _HANDING_ON)


def _upstream(index: GraphIndex, names: Iterable[str], passes: Callable[[str], bool]) -> set[str]:
    """Return these tensors, and all from which they follow through operators that pass."""
    found: set[str] = set()
    pending = set(names)
    while pending := pending - found - {""}:
        found |= pending
        nodes = (node for node in _producers(index, pending) if passes(node.op_type))
        pending = {name for node in nodes for name in node.input}
    return found
