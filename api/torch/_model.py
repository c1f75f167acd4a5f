"""The model behind a Module, and all that it takes from `onnxgrad.train`.

PyTorch owns the parameters and changes them between calls, so the model takes them as inputs, as it
does the running statistics and the factors of any LoRA. They are chosen by the same code as for a
training step. `write` puts their present numbers back into the model's own file.
"""

import functools
from collections.abc import Mapping
from typing import Any

from onnx import ModelProto

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import BOOL, FLOAT32, Array, is_float, tangent_dtype
from ..builder.errors import Error, ModelError
from ..builder.files.storage import ArrayStorage
from ..builder.graph import Graph, weights_by_name
from ..builder.importer.load import load
from ..builder.ir.tensor import Tensor
from ..builder.ir.walk import ancestors
from ..builder.substitution import Substitution
from ..export.atomic import writable_path
from ..export.model import _checked_outputs, to_onnx
from ..gradgen.analysis.parameters import Arrays, linear_layers, storage_of
from ..runtime.source import Source, as_source
from ..runtime.stages import Stage
from ..train._files import PathLike, refuse_replacing
from ..train._lora.adapters import Adapting, LoRA, factor_names, new_adapters
from ..train._lora.writing import Merging
from ..train._obstacles import naming_unread_operators
from ..train._statistics import with_statistics
from ..train._weights.matching import MismatchError
from ..train._weights.placing import separate, stored_tensor, stored_tensors
from ..train._weights.selection import select
from ..train._weights.stand_ins import named_weight, stand_ins_of
from ..train._write_back import _fitted, write_with_numbers


class Model:
    """A loaded model, with its parameters and running statistics turned into inputs.

    It never changes, so the copies of a Module share it.
    """

    def __init__(self, model: Any, trainable: Any, options: Mapping[str, Any]) -> None:
        self._options, self._file = options, None
        if isinstance(model, Graph | Mapping):
            if options:
                raise Error(
                    f"the option {min(options)} is for loading a file, and this model is loaded "
                    "already. Give it to og.load instead."
                )
            outputs = model.outputs if isinstance(model, Graph) else model
            graph = _checked_outputs(outputs) or Graph()
        else:
            self._file = as_source(model, "portable")
            # The weights of a large file stay on the disk, in a private copy.
            graph = self._file.open(functools.partial(load, **options), may_map=True)
            outputs = graph.outputs
        self.output_names = tuple(outputs)
        self.inputs = dict(graph.inputs)
        with naming_unread_operators(graph):
            self._choose(trainable, graph, list(outputs.values()))

    def _choose(self, trainable: Any, graph: Graph, ys: list[Tensor]) -> None:
        listed = list(trainable) if isinstance(trainable, list | tuple) else [trainable]
        loras = [each for each in listed if isinstance(each, LoRA)]
        patterns = [each for each in listed if not isinstance(each, LoRA)]
        # Training chooses among the weights under a loss, and any output may go into one here.
        floats = (ops.astype(ops.sum(y), FLOAT32) for y in ys if is_float(y.dtype))
        loss, weights = sum(floats, ops.constant(0, FLOAT32)), weights_by_name(graph, ys)
        arrays = Arrays(weights, [loss])
        trained = select(arrays, loss, patterns, (), bool(loras)).trained if patterns else {}
        (tracked, *ys), updated = with_statistics([loss, *ys], arrays.by_name)
        arrays = arrays if tracked is loss else Arrays(weights, [tracked])
        updated = {name: new for name, new in updated.items() if name not in trained}
        self._adapters = new_adapters(loras, linear_layers(arrays)) if loras else {}
        self._trainable = [*trained, *loras]
        self._copies = {
            name: {other: turned for other, (_, turned) in parameter.copies.items()}
            for name, parameter in trained.items()
        }

        def carry(name: str, array: Tensor, is_own: bool) -> Tensor:
            return array if is_own else named_weight(graph, name, storage_of(array))

        replaced = stand_ins_of(graph, arrays, {*trained, *updated}, trained, carry)
        own = {name: replaced.get(array, array) for name, array in arrays.by_name.items()}
        factors = {
            name: named_weight(graph, name, ArrayStorage(array))
            for module, adapter in self._adapters.items()
            for name, array in zip(factor_names(module), (adapter.a, adapter.b), strict=True)
        }
        self.parameters = {name: own[name] for name in trained} | factors
        self.statistics = {name: own[name] for name in updated}
        self._plain = ys, {old: t for old, t in replaced.items() if t.node.op is not P.Constant}

        is_training = P.Input(dtype=BOOL, dims=())
        is_training.graph = graph
        ys = Adapting([*ys, *updated.values()], self._adapters, factors, is_training).outputs
        ys = Substitution(ys, replaced).outputs
        used = {node.outputs[0] for node in ancestors(ys) if node.op is P.Input}
        self.fed = {name: x for name, x in self.inputs.items() if x in used}
        self.fed |= self.parameters | self.statistics
        # An adapter's dropout takes the mode as a last input.
        self.takes_mode = is_training in used
        self.stage = Stage([*self.fed.values(), *[is_training] * self.takes_mode], ys)

    @functools.cached_property
    def _source(self) -> Source:
        if self._file is not None:
            return self._file
        # A model that has no file gets one in which each parameter is one weight.
        outputs = dict(zip(self.output_names, Substitution(*self._plain).outputs, strict=True))
        return as_source(to_onnx(outputs, list(self.inputs.values())), "portable")

    @functools.cached_property
    def _as_stored(self) -> Graph:
        """The graph of the file, which stays at hand when `write` has replaced that file."""
        return self._source.open(load, may_map=True)

    def _numbers(self, model: ModelProto, given: Mapping[str, Array]) -> list[tuple[Any, Array]]:
        """For tensors of `model`, which is given any weights and nodes that it needs."""
        graph = self._as_stored
        assert graph._file is not None
        arrays, notes = Arrays(graph.weights, graph.outputs.values()), graph._file.notes
        # The parameter or statistic that each array holds, and whether it is the transpose.
        held = {name: (name, False) for name in (*self._copies, *self.statistics)}
        for name, copies in self._copies.items() if self._file else ():
            held |= {other: (name, turned) for other, turned in copies.items()}
        numbers = {n: given[key].T if turned else given[key] for n, (key, turned) in held.items()}
        tensors = stored_tensors(model)
        apart = [
            a for a, w in notes.aliases.items() if held.get(a) != held.get(w) or self._adapters
        ]
        separate(model, tensors, notes, apart)
        adapters = {}
        for module, adapter in self._adapters.items():
            a, b = (given[name] for name in factor_names(module))
            adapters[module] = a, b * (adapter.lora.alpha / adapter.lora.rank)
        Merging(model, arrays, numbers, ()).add(adapters)
        placed = []
        # An alias that is still one follows its weight.
        for name in (name for name in numbers if name in tensors or name not in notes.aliases):
            tensor, old = stored_tensor(tensors, name), storage_of(arrays.by_name[name])
            array = numbers[name].astype(tangent_dtype(old.dtype), copy=False)
            placed.append((tensor, _fitted(name, array, old)))
        return placed

    def write(self, given: Mapping[str, Array], path: PathLike) -> None:
        """Write the model's file with these numbers for its parameters and statistics."""
        output = writable_path(path)
        refuse_replacing(output, "a model")
        for name, array in given.items():
            if array.shape != self.fed[name].shape:
                raise ModelError(
                    f"cannot write {name!r}: it has the shape {list(array.shape)}, and the model "
                    f"needs {list(self.fed[name].shape)}. Put a parameter of that shape back."
                )
        model = ModelProto.FromString(self._source.content())
        try:
            write_with_numbers(model, self._source.folder, self._numbers(model, given), output)
        except MismatchError as cause:
            raise ModelError(f"cannot write the parameters into the model: {cause}.") from None

    def __deepcopy__(self, memo: Any) -> "Model":
        return self

    def __reduce__(self) -> Any:
        return Model, (self._source, self._trainable, self._options)
