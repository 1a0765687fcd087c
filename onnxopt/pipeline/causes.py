"""Trace the nodes that fall back to ONNX Runtime to a few causes, and say what to do about each.

A pass sees one node. Whether its advice is worth giving, and whether there is better, depends on
where that node lies in the model, which is known here.
"""

from __future__ import annotations

import shlex
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from onnxopt.custom_ops.ir.plan import Plan
from onnxopt.models import survey
from onnxopt.models.functions import Functions
from onnxopt.models.graph_index import subgraphs
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.pipeline.analysis import Analysis
from onnxopt.pipeline.arithmetic import is_matmul_like

_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_QUANTIZABLE = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass
class Root:
    """One cause. Nodes are known by their position."""

    refusal: Refusal  # of the first node
    nodes: list[int] = field(default_factory=list)
    followers: list[int] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)


class Causes:
    """The `roots` of a model's fallback nodes, and each node's own reason in `reasons`."""

    def __init__(
        self, analysis: Analysis, fallback: Mapping[int, Refusal], plans: Sequence[Plan]
    ) -> None:
        self._analysis, self._index = analysis, analysis.index
        self._functions = Functions(self._index.model)
        self._order = self._index.between((), analysis.values.graph.outputs)
        self._after_a_region = self._following_from(y.name for p in plans for y in p.outputs)
        region_inputs = (x.name for plan in plans for x in plan.inputs)
        self._before_a_region = set(self._index.between((), region_inputs))
        self.reasons = {i: self._restated(i, refusal) for i, refusal in fallback.items()}
        nodes = list(survey.nested_nodes(self._index.nodes[position] for position in fallback))
        self.is_float_model = (
            not plans
            and any(map(is_matmul_like, nodes))
            and not survey.is_quantized(self._index.model)
            and not any(refusal.code is Code.INTERNAL_ERROR for refusal in fallback.values())
        )
        self._is_half_quantized = not plans and all(
            refusal.code is Code.NOT_QUANTIZED
            for position, refusal in self.reasons.items()
            if is_matmul_like(self._index.nodes[position])
        )
        self.roots = [self._float_root()] if self.is_float_model else self._roots()

    def _following_from(self, names: Iterable[str]) -> set[str]:
        found = set(names)
        for position in self._order:
            if not found.isdisjoint(self._index.reads[position]):
                found.update(self._index.nodes[position].output)
        return found

    def _restated(self, position: int, refusal: Refusal) -> Refusal:
        """Return the reason that still holds once the first that a pass met is fixed."""
        node = self._index.nodes[position]
        if refusal.code is Code.INTERNAL_ERROR or position in self._analysis.followers:
            return refusal
        if self._functions.is_call(node):
            return Refusal("it calls a function that cannot be inlined", Code.FUNCTION)
        if any(subgraphs(node)):
            inside = list(survey.nested_nodes([node]))
            advice = (
                f"Export the quantized layers inside the {node.op_type} as a model of their own, "
                "and call that from your program."
            )
            has_layers = any(map(survey.is_quantizing, inside)) and any(map(is_matmul_like, inside))
            reason = "onnxopt does not look inside its subgraphs"
            return Refusal(reason, Code.SUBGRAPH, advice=advice if has_layers else "")
        return refusal

    def _roots(self) -> list[Root]:
        roots: dict[tuple[Code, str], Root] = {}
        root_of: dict[int, Root] = {}

        def start(position: int) -> None:
            refusal = self.reasons[position]
            root = roots.setdefault((refusal.code, refusal.template), Root(refusal))
            root.nodes.append(position)
            root_of[position] = root

        own = self._with_own_reasons()
        for position in own:
            start(position)
        neighbours = self._neighbours()
        waiting = deque(own)
        while waiting:  # each other node follows the nearest of those
            position = waiting.popleft()
            for neighbour in neighbours[position]:
                if neighbour not in root_of:
                    root_of[neighbour] = root_of[position]
                    root_of[position].followers.append(neighbour)
                    waiting.append(neighbour)
        for position in self.reasons.keys() - root_of.keys():
            start(position)
        for root in roots.values():
            members = {*root.nodes, *root.followers}
            root.nodes = sorted(self._without_conversions(root.nodes))
            root.followers = sorted(members.difference(root.nodes))
            root.advice = self._advice(root)
        return list(roots.values())

    def _with_own_reasons(self) -> list[int]:
        """A group's nodes share one refusal, which is about its operator, not its Q or DQ."""
        groups: dict[int, list[int]] = {}
        for position in self.reasons:
            if position not in self._analysis.followers and not self._lacks_a_type(position):
                refusal = self._analysis.fallback.get(position) or self.reasons[position]
                groups.setdefault(id(refusal), []).append(position)
        nodes, static = self._index.nodes, self._analysis.values.graph.constants.from_shapes
        own = []
        for group in groups.values():
            products = [i for i in group if is_matmul_like(nodes[i])]
            operators = self._without_conversions(group)
            on_data = [i for i in operators if static.isdisjoint(nodes[i].output)]
            own += products or on_data or operators[-1:]
        return sorted(own)

    def _without_conversions(self, positions: list[int]) -> list[int]:
        """Return all that are no QuantizeLinear or DequantizeLinear, unless there are no others."""
        operators = [i for i in positions if self._index.nodes[i].op_type not in _CONVERSIONS]
        return operators or positions

    def _lacks_a_type(self, position: int) -> bool:
        """Tell whether a node falls back since an earlier one leaves a tensor's type unknown."""
        refusal = self.reasons[position]
        name = refusal.tensor
        if self._index.producers.get(name) not in self.reasons:
            return False
        if refusal.code is Code.UNKNOWN_TYPE:
            return True
        # A Reshape, say, whose shape would be known if it were not the Shape of such a tensor.
        is_shape = name in self._analysis.values.graph.constants.from_shapes
        return is_shape and any(
            self.reasons[i].code is Code.UNKNOWN_TYPE
            for i in self._index.between(self._analysis.values.sizes, [name])
            if i in self.reasons and self._index.nodes[i].op_type in ("Shape", "Size")
        )

    def _neighbours(self) -> dict[int, list[int]]:
        neighbours: dict[int, list[int]] = {position: [] for position in self.reasons}
        for position in self.reasons:
            for name in self._index.reads[position]:
                if (producer := self._index.producers.get(name)) in neighbours:
                    neighbours[position].append(producer)
                    neighbours[producer].append(position)
        return neighbours

    def _advice(self, root: Root) -> list[str]:
        nodes = self._index.nodes
        # Fixing a follower gains something only if it is a MatMul, around which a region forms.
        gainful = [*root.nodes, *(i for i in root.followers if is_matmul_like(nodes[i]))]
        advice = list(dict.fromkeys(filter(None, (self.reasons[i].advice for i in gainful))))
        first = nodes[root.nodes[0]]
        if is_matmul_like(first):
            if self._is_half_quantized and root.refusal.code is Code.NOT_QUANTIZED:
                advice.append(
                    "No layer has both its input and its weights quantized. Run `onnxopt quantize` "
                    "on the float model that this one was made from."
                )
        elif root.refusal.code is Code.NO_KERNEL and any(map(self._splits_a_region, root.nodes)):
            advice.append(
                f"{first.op_type} lies between two regions. If the model can do without it, remove "
                "it or use an operator that onnxopt runs."
            )
        return advice

    def _splits_a_region(self, position: int) -> bool:
        is_after = not self._after_a_region.isdisjoint(self._index.reads[position])
        return is_after and position in self._before_a_region

    def _float_root(self) -> Root:
        nodes, root = self._index.nodes, Root(Refusal("it is not quantized", Code.NOT_QUANTIZED))
        for position in self.reasons:
            has_products = any(map(is_matmul_like, survey.nested_nodes([nodes[position]])))
            (root.nodes if has_products else root.followers).append(position)
        saved = [r.advice for r in self.reasons.values() if r.code is Code.SAVED_BY_ORT]
        if saved:
            root.advice = saved[:1]
        elif survey.is_fp16(self._index.model):
            root.advice = ["Export it in float32, and run `onnxopt quantize` on that."]
        elif any(nodes[i].op_type in _QUANTIZABLE for i in root.nodes):
            root.advice = [f"Quantize it on real samples: {self._quantize_command()}"]
        return root

    def _quantize_command(self) -> str:
        path = self._index.model.path
        source, stem = (str(path), path.stem) if path else ("float.onnx", "model")
        words = ["quantize", source, "--inputs", "samples.npz", "-o", f"{stem}.int8.onnx"]
        return shlex.join(["onnxopt", *words])
