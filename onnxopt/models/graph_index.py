"""Find the part of a graph that computes some tensors from others."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.models.external_data import is_external, tensors
from onnxopt.models.model_files import Model, embed

_NO_NAMES = ("none", "null", "unknown", "dynamic")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the graphs that are attributes of `node`."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def reads(node: onnx.NodeProto) -> list[str]:
    """Return the tensors that `node` reads, those that its subgraphs capture included."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = {value.name for value in graph.input}
        local.update(tensor.name for tensor in graph.initializer)
        local.update(tensor.values.name for tensor in graph.sparse_initializer)
        local.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)]
        used += [value.name for value in graph.output]
        names += [name for name in used if name not in local]
    return list(dict.fromkeys(names))


def label(node: onnx.NodeProto) -> str:
    """Return the name that reports give `node`: its own, or else that of its first output."""
    return node.name or next((name for name in node.output if name), node.op_type)


def is_name(dim_param: str) -> bool:
    """Tell whether a dimension is named. Exporters write "?" or "None" for one that is not."""
    return any(map(str.isalpha, dim_param)) and dim_param.lower() not in _NO_NAMES


def tensor_type(array: Array) -> onnx.TypeProto:
    """Return the type and static shape of `array`."""
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_type_proto(kind, array.shape)


class GraphIndex:
    """The main graph of a model, indexed by tensor name. Nodes are known by their position."""

    def __init__(self, model: Model) -> None:
        graph = model.proto.graph
        self.model = model
        self.nodes = list(graph.node)
        self.reads = [reads(node) for node in self.nodes]
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self.stored = {*self.initializers, *self._sparse}
        self.producers = {
            name: index for index, node in enumerate(self.nodes) for name in node.output if name
        }

    def array(self, name: str) -> Array:
        """Return the value of an initializer, dense or sparse."""
        if name in self.initializers:
            return self.model.array(self.initializers[name])
        sparse = self._sparse[name]
        values, places = self.model.array(sparse.values), self.model.array(sparse.indices)
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense[np.unravel_index(places, dense.shape) if places.ndim == 1 else (*places.T,)] = values
        return dense

    def between(self, given: Container[str], wanted: Iterable[str]) -> list[int]:
        """Return the nodes that compute `wanted` from `given`, each after those that it reads.

        The order follows from the connections alone, not from the order of the file.
        """
        order: list[int] = []
        seen: set[int] = set()
        stack: list[tuple[int | None, Iterator[str]]] = [(None, iter(wanted))]
        while stack:
            reader, names = stack[-1]
            for name in names:
                index = self.producers.get(name)
                if index is not None and index not in seen and name not in given:
                    seen.add(index)
                    stack.append((index, iter(self.reads[index])))
                    break
            else:
                stack.pop()
                if reader is not None:
                    order.append(reader)
        return order

    def free_names(self, nodes: Sequence[int]) -> list[str]:
        """Return the tensors that `nodes` read and do not make, in order of first use."""
        made = {name for index in nodes for name in self.nodes[index].output}
        used = (name for index in nodes for name in self.reads[index])
        return list(dict.fromkeys(name for name in used if name not in made))

    def extract_for(self, given: Mapping[str, Array], wanted: Sequence[str]) -> onnx.ModelProto:
        """Like `extract`, for inputs with the types and shapes of these arrays."""
        used = [*self.free_names(self.between(given, wanted)), *wanted]
        return self.extract({n: tensor_type(given[n]) for n in used if n in given}, wanted)

    def extract(
        self, given: Mapping[str, onnx.TypeProto], wanted: Sequence[str]
    ) -> onnx.ModelProto:
        """Return a self-contained model of `wanted`. Its inputs are what it needs of `given`."""
        source = self.model.proto
        nodes = self.between(given, wanted)
        part = onnx.ModelProto(ir_version=max(source.ir_version, 4))
        part.opset_import.extend(source.opset_import)
        if any(self.nodes[i].domain or any(subgraphs(self.nodes[i])) for i in nodes):
            part.functions.extend(source.functions)
        part.graph.name = "part"
        part.graph.node.extend(self.nodes[index] for index in nodes)
        part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
        unmade = [name for name in wanted if name in given or name not in self.producers]
        for name in dict.fromkeys([*self.free_names(nodes), *unmade]):
            if name in given:
                part.graph.input.append(onnx.helper.make_value_info(name, given[name]))
            elif name in self.initializers:
                part.graph.initializer.append(self.initializers[name])
            elif name in self._sparse:
                part.graph.sparse_initializer.append(self._sparse[name])
        is_whole = not any(map(is_external, tensors(part)))
        return part if is_whole else embed(replace(self.model, proto=part))
