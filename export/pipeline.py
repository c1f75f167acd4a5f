"""The passes that turn the user's Tensors into primitives that each have an ONNX form.

1. *Simplify* folds constants, drops identities, and keeps or opens each fused operator.
2. *Tune* chooses quicker forms. It comes second since it must know what else uses a value.
3. *Lower* replaces each primitive that the target has no kernel for, in its dtype.
"""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..builder import primitives as P
from ..builder.dtypes import BFLOAT16, FLOAT64, is_float
from ..builder.ir import sizes
from ..builder.ir.interpreter import Env
from ..builder.ir.node import Node, Tensors
from ..builder.ir.sizes import Atom, Dim, Leaf, Size
from ..builder.ir.tensor import Tensor, UnknownShape
from ..builder.ir.values import SizeMap, dims_tensor, sizes_tensor
from ..builder.ir.walk import ancestors
from ..builder.ranges import ANY
from .opsets import highest_opset, versioned
from .overwriting import overwrites, overwriting_in_sight
from .passes import SIMPLIFICATIONS, TUNINGS
from .passes.kernel import Kernel
from .passes.lower import LOWERINGS
from .passes.memory.recomputation import recomputed
from .passes.rewriter import Rewriter, Rules
from .passes.tune.loops import with_loops_merged
from .passes.unrolling import with_short_loops_unrolled
from .target import Target

_NO_WORK = P.Transpose, P.Expand, P.Cast, P.Fused, P.Onnx
# The kept operators for which ONNX Runtime has a float64 kernel at every opset.
_FLOAT64_KERNELS = frozenset({"Gemm", "LayerNormalization", "MaxPool", "TopK", "Split", "Einsum"})
# Kernels that are slower and less accurate than our forms, which their derivatives bring anyway.
_FOURIER_KERNELS = frozenset({"DFT", "STFT"})


class Prepared(NamedTuple):
    outputs: list[Tensor]
    nodes: list[Node]
    # Each tensor that the file may take as an input, and the user's Tensor that it stands for.
    inputs: dict[Tensor, Tensor]
    names: dict[Tensor, str]
    target: Target


def _defining(dims: sizes.Shape | UnknownShape) -> list[Tensor]:
    if isinstance(dims, UnknownShape):
        return [] if dims.tensor.dtype.kind == "V" else [dims.tensor]
    return [leaf.tensor for leaf in sizes.leaves_of(dims)]


def _is_input_size(atom: Atom | None) -> bool:
    return isinstance(atom, Leaf) and atom.is_dim and atom.tensor.node.op is P.Input


def _has_kernel(node: Node) -> bool:
    form = node.attrs["form"]
    dtypes = {operand.dtype for operand in (*P.fused_parts(node)[0], *node.outputs)}
    return BFLOAT16 not in dtypes and (FLOAT64 not in dtypes or form.op_type in _FLOAT64_KERNELS)


class _Simplifier(Rewriter):
    """The first pass. It also cuts the graph at the inputs and settles each Fused node."""

    def __init__(self, target: Target, cuts: Iterable[Tensor]) -> None:
        super().__init__(SIMPLIFICATIONS, Rules(), target, {})
        self.cuts = set(cuts)
        self.inputs: dict[Tensor, Tensor] = {}
        self._stand_ins: dict[Tensor, Tensor] = {}
        self._opened: set[Node] = set()
        self._opset: int | None = None
        # The replacements in all enclosing bodies: a size may come from what no body captures.
        self._in_scope = ChainMap(self.env)
        self._own_sizes: dict[Dim, Dim] = {}
        self._fed_sizes = SizeMap()

    def _is_kept(self, node: Node) -> bool:
        if node in self._opened or not _has_kernel(node):
            return False
        form, first, last = versioned(node)
        return self._opset is None or bool(form.domain) or first <= self._opset <= last

    def follow(self, node: Node) -> Sequence[Tensor]:
        if node.op is not P.Fused:
            return node.inputs
        inputs, results = P.fused_parts(node)
        if not self._is_kept(node):
            return results
        return [*inputs, *(tensor for result in results for tensor in _defining(result.dims))]

    def plan(self, outputs: Sequence[Tensor]) -> list[Node]:
        """The nodes to visit, once it is known which Fused ones cannot stay operators."""
        nodes = ancestors(outputs, follow=self.follow)
        kept = [node for node in nodes if node.op is P.Fused and self._is_kept(node)]
        self._opset = highest_opset(nodes)
        if not all(map(self._is_kept, kept)):
            nodes = ancestors(outputs, follow=self.follow)
        self._opened |= overwriting_in_sight(nodes, self.follow, set(outputs), self.cuts)
        self._find_opened(nodes, set())
        return ancestors(outputs, follow=self.follow) if self._opened else nodes

    def _find_opened(self, nodes: list[Node], fed: set[Tensor]) -> None:
        fused = {inner: n for n in nodes if n.op is P.Fused for inner in P.fused_interior(n)}
        if fused and any(node.op is P.Fourier and node.origin.order for node in nodes):
            self._opened |= {
                n for n in fused.values() if n.attrs["form"].op_type in _FOURIER_KERNELS
            }
        for node in nodes:
            for body in P.bodies_of(node):
                inside = ancestors(body.results, body, self.follow)
                self._opened.update(filter(overwrites, inside))
                self._find_opened(inside, {*body.params, *body.captures})
            if not fused or node.op is P.Sizes:
                continue
            if node.op is P.Input or not fed.isdisjoint(node.inputs):
                fed.update(node.outputs)
                # Work on weights and sizes alone, and finding indices, is cheap to do twice.
                is_work = node.op.kind not in ("alias", "reshape") and node.op not in _NO_WORK
                if is_work and node in fused and is_float(node.outputs[-1].dtype):
                    self._opened.add(fused[node])

    def nodes_of(self, body: P.Body) -> list[Node]:
        return ancestors(body.results, body, self.follow)

    def run_body(self, body: P.Body, env: Env) -> None:
        outer, self._in_scope = self._in_scope, self._in_scope.new_child(env)
        try:
            super().run_body(body, env)
        finally:
            self._in_scope = outer

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        op = node.op
        outputs: Sequence[Tensor]
        if op is P.Fused:
            outputs = self._settle(node, env)
        elif op is P.Sizes and self._fed_sizes:
            outputs = (sizes_tensor(self._moved(node.attrs["sizes"]), node.attrs["scalar"]),)
        elif op is P.Input:
            return (self.stand_in(node.outputs[0]),)
        else:
            outputs = Rewriter.visit(self, node, env)
        if not self.cuts or self.cuts.isdisjoint(node.outputs):
            return outputs
        pairs = zip(node.outputs, outputs, strict=True)
        return tuple(self.stand_in(old) if old in self.cuts else new for old, new in pairs)

    def _moved(self, shape: sizes.Shape) -> sizes.Shape:
        return self._fed_sizes.apply(shape, self._in_scope)

    def _settle(self, node: Node, env: Env) -> Tensors:
        inputs, results = P.fused_parts(node)
        if not self._is_kept(node):
            return tuple(env.get(result, result) for result in results)
        shapes = [
            sizes_tensor(self._moved(t.shape)) if t.has_rank else self._unknown_shape(t)
            for t in results
        ]
        attrs = {"form": node.attrs["form"], "dtypes": tuple(result.dtype for result in results)}
        return Kernel.bind([*(env.get(each, each) for each in inputs), *shapes], attrs)

    def _unknown_shape(self, result: Tensor) -> Tensor:
        assert isinstance(result.dims, UnknownShape)
        source = result.dims.tensor
        if source in self._in_scope or source.dtype.kind != "V":
            return dims_tensor(self._in_scope.get(source, source).dims)
        return dims_tensor(P.placeholder(source, dims=result.dims.declared).dims)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """The input of the file for `tensor`, whose sizes refer to nothing that is computed."""
        if tensor in self._stand_ins:
            return self._stand_ins[tensor]
        dims = tensor.dims
        if isinstance(dims, UnknownShape):
            is_plain = dims.tensor.node.op is P.Input
            new = (
                tensor
                if is_plain and tensor.node.op is P.Input
                else P.Input.build((), {"dtype": tensor.dtype, "dims": dims.declared})[0]
            )
        else:
            new = self._with_own_sizes(tensor)
        if tensor.node.op is P.Weight:
            # Unlike other feeds, a weight holds no inf or NaN on purpose.
            new.range = ANY
        self._stand_ins[tensor], self.inputs[new] = new, tensor
        return new

    def _with_own_sizes(self, tensor: Tensor) -> Tensor:
        is_input = tensor.node.op is P.Input

        def stays(size: Dim) -> bool:
            if isinstance(size, int) or _is_input_size(size.atom):
                return True
            return is_input and all(map(_is_input_size, sizes.leaves_of([size])))

        if is_input and all(map(stays, tensor.shape)):
            return tensor
        dims = [size if stays(size) else self._own_sizes.get(size) for size in tensor.shape]
        (new,) = P.Input.build((), {"dtype": tensor.dtype, "dims": dims})
        for old, own in zip(tensor.shape, new.shape, strict=True):
            if isinstance(old, Size) and old != own:
                self._own_sizes.setdefault(old, own)
                if not is_input:
                    self._fed_sizes.learn(old, own)
        return new


def prepare(outputs: Sequence[Tensor], inputs: Sequence[Tensor], target: Target) -> Prepared:
    first = _Simplifier(target, inputs)
    nodes = first.plan(outputs)
    recomputing = {node.origin.order for node in nodes if node.origin.recomputes}
    for tensor in inputs:
        first.stand_in(tensor)
    first.run(nodes, first.env)
    results = [first.env.get(output, output) for output in outputs]
    if not recomputing and any(node.op is P.Loop for node in P.with_bodies(nodes)):
        results = with_loops_merged(results, target, first.names)
    changed = True
    # Lowering comes last, since it hides from the tunings what they look for.
    for rules in (TUNINGS, LOWERINGS):
        rewriter = Rewriter(rules, SIMPLIFICATIONS, target, first.names)
        nodes = ancestors(results) if changed else nodes
        rewriter.find_readers(nodes, results)
        rewriter.run(nodes, rewriter.env)
        results = [rewriter.env.get(result, result) for result in results]
        changed = bool(rewriter.env)
        if rules is TUNINGS and recomputing:
            results, changed = recomputed(results, max(recomputing)), True
    nodes = ancestors(results) if changed else nodes
    # A file without a derivative keeps the loops of its model.
    if not target.has_loops and any(node.origin.order for node in nodes):
        results, nodes = with_short_loops_unrolled(results, nodes, target, first.names)
    return Prepared(results, nodes, first.inputs, first.names, target)
