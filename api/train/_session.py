"""The ONNX Runtime session that a Trainer runs its step in."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from onnx import ModelProto

from ..builder.dtypes import Array
from ..builder.errors import ModelError
from ..runtime.device import DeviceArray
from ..runtime.errors import FeedError, RunError
from ..runtime.feeds import Signature
from ..runtime.session import Session
from ..runtime.source import Source, as_source
from ._files import PathLike
from ._losses import BAD_LABEL
from ._names import NEXT
from ._seeds import reseeded

# Up to this, the time that copies of the frozen matrices save is worth their memory.
_MOST_COPIED = 2**28


def _matrix_bytes(model: ModelProto) -> int:
    """Of the stored matrices that products read, as the float32 that the CPU computes in."""
    products = (node for node in model.graph.node if node.op_type in ("MatMul", "Gemm"))
    operands = {name for node in products for name in node.input}
    return sum(4 * math.prod(t.dims) for t in model.graph.initializer if t.name in operands)


def options_for_quantisers(model: ModelProto) -> dict[str, Any]:
    """ONNX Runtime's rewrites of quantised activations would round the trained weights."""
    has_quantiser = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
    return {"session.disable_quant_qdq": True} if has_quantiser else {}


def open_step(path: PathLike) -> tuple[Source, ModelProto]:
    """The file, and its model without the numbers of large weights."""
    if not isinstance(path, str | os.PathLike):
        raise ModelError(
            f"a step is given by its path, not as a {type(path).__name__}. Pass what save_step "
            "returned, or the name of its file."
        )
    source = as_source(path, "portable")
    return source, source.structure()


@contextmanager
def naming_bad_labels() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        if found := re.search(f"Name:'({BAD_LABEL}[^'_]*)", str(error)):
            raise FeedError(f"{found[1]}, or -100 to leave an entry out.") from None
        raise


class StepSession(Session):
    """Runs a step whose random generators have been used in `runs` earlier runs."""

    def __init__(self, source: Source, runs: int, *args: Any, **options: Any) -> None:
        self._earlier_runs = runs
        super().__init__(source, *args, **options)
        # The state has been checked when it was loaded.
        outputs = set(self.output_names)
        fed = {name: slot for name, slot in self._slots.items() if NEXT + name not in outputs}
        required = [fed.pop(name) for name in self.input_names if name in fed]
        self._batch_signature = Signature(required, list(fed.values()))

    def _open(self, edit: Callable[[bytes], bytes] | None = None) -> Any:
        runs = self._earlier_runs
        return super()._open((lambda step: reseeded(step, runs)) if runs else edit)

    def _default_options(self) -> dict[str, Any]:
        # From the second run on, a pattern takes one large block beside what the first run took.
        options = super()._default_options() | {"enable_mem_pattern": False}
        options |= options_for_quantisers(model := self._source.structure())
        if _matrix_bytes(model) > _MOST_COPIED:
            # Folding its transpose or packing it would copy each frozen matrix, once for each pass.
            options["session.disable_prepacking"] = True
            options["optimization.disable_specified_optimizers"] = "ConstantFolding"
        return options

    def check(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        """Check all feeds but the state."""
        return self._batch_signature.checked(feeds)

    def run_into(
        self, feeds: Mapping[str, Any], into: Mapping[str, DeviceArray]
    ) -> dict[str, Array]:
        """Run on checked feeds, with some outputs into these arrays. Returns what is no state."""
        names = [name for name in self.output_names if name in into or not name.startswith(NEXT)]
        with naming_bad_labels():
            results = self._run_bound(feeds, names, self.provider, into)
        return {name: result.numpy() for name, result in results.items() if name not in into}
