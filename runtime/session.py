"""Running a model on ONNX Runtime."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnx import TensorProto

from ..builder.dtypes import Array, from_onnx_type
from ..builder.errors import DTypeError, Error, ModelError, UnknownNameError, suggestion
from ..builder.files.conventions import PRODUCER
from ..builder.importer.load import load
from .device import HOST, DeviceArray, Place, copied_to, is_numpy_native, shared_with_host
from .errors import FeedError, ProviderError, RunError, reason
from .feeds import Signature, Slot, converted
from .memory import first_run_options, trim_heap
from .options import SessionOptions, check_threads, session_options
from .providers import NAMES, Provider, choose_provider, open_session
from .source import OUTPUT_SUFFIX, Model, Source, as_source

_EXTERNAL_FOLDER = "session.model_external_initializers_file_folder_path"
_FATAL_ONLY = 4


class _Options(NamedTuple):
    provider: str
    device_id: int
    threads: int | None
    tf32: bool
    session_options: SessionOptions | None


def _slots(arguments: Sequence[Any]) -> list[Slot]:
    slots = []
    for argument in arguments:
        if argument.type.startswith("tensor("):
            code = TensorProto.DataType.Value(argument.type[len("tensor(") : -1].upper())
            slots.append(Slot(argument.name, from_onnx_type(code), tuple(argument.shape)))
        else:
            slots.append(Slot(argument.name, None, None))
    return slots


def _with_unknown_ranks(slots: list[Slot], source: Source) -> list[Slot]:
    # ONNX Runtime reports an undeclared rank as rank 0.
    if all(slot.shape != () for slot in slots):
        return slots
    inputs = source.structure().graph.input
    ranked = {info.name for info in inputs if info.type.tensor_type.HasField("shape")}
    return [slot if slot.name in ranked else slot._replace(shape=None) for slot in slots]


class Session:
    """A model that is ready to run on ONNX Runtime. It can be pickled.

    Args:
        model: a path, bytes, a ModelProto, or a mapping of output names to Tensors.
        provider: "cpu", "cuda", "webgpu", or "auto" for CUDA where it works and else the CPU. The
            attribute `provider` says which was chosen.
        device_id: which GPU.
        threads: how many threads an operator may use on the CPU. The default is one for each core.
        tf32: lets CUDA round the operands of float32 products to 10 bits, which is faster.
        session_options: a mapping of attributes of `onnxruntime.SessionOptions` and of dotted
            configuration keys, which is laid over Session's own choices; or such an object, which
            replaces them and does not pickle.

    Example:
        >>> x = og.Graph().input("x", "float32", ["n"])
        >>> og.Session({"dx": og.grad(x * x, x)}, "cpu").run({"x": [1, 2]})["dx"]
        array([2., 4.], dtype=float32)
    """

    def __init__(
        self,
        model: Model | Source,
        provider: str = "auto",
        device_id: int = 0,
        *,
        threads: int | None = None,
        tf32: bool = False,
        session_options: SessionOptions | None = None,
    ) -> None:
        check_threads(threads)
        self.provider: Provider = choose_provider(provider, device_id)
        self._options = _Options(provider, device_id, threads, tf32, session_options)
        self._place = HOST if self.provider == "cpu" else Place(self.provider, device_id)
        self._source = as_source(model, self.provider)
        self._session = self._open()
        trim_heap()
        self._run_options = first_run_options(self._session) if self.provider == "cpu" else None

        required = _with_unknown_ranks(_slots(self._session.get_inputs()), self._source)
        optional = _slots(self._session.get_overridable_initializers())
        outputs = _slots(self._session.get_outputs())
        is_ours = self._session.get_modelmeta().producer_name == PRODUCER
        self._signature = Signature(required, optional, self._source.unused, names_bind=is_ours)
        self._slots = {slot.name: slot for slot in (*required, *optional)}
        self.input_names: tuple[str, ...] = tuple(slot.name for slot in required)
        self._in_model = {slot.name.removesuffix(OUTPUT_SUFFIX): slot.name for slot in outputs}
        self.output_names: tuple[str, ...] = tuple(self._in_model)
        self._containers = {slot.name for slot in (*required, *outputs) if slot.dtype is None}
        self._needs_binding = not all(
            slot.dtype is None or is_numpy_native(slot.dtype) for slot in (*required, *outputs)
        )

    def _default_options(self) -> dict[str, Any]:
        return {
            # Failures arrive as exceptions, and need not be printed as well.
            "log_severity_level": _FATAL_ONLY,
            # One planned block for all values saves microseconds, and takes more room than they do.
            "enable_mem_pattern": not self._source.is_large,
        }

    def _open(self, edit: Callable[[bytes], bytes] | None = None) -> Any:
        source, (_, device_id, threads, tf32, given) = self._source, self._options

        def opener(model: bytes | Path) -> Any:
            defaults = self._default_options()
            if isinstance(model, bytes) and source.path is not None:
                defaults[_EXTERNAL_FOLDER] = source.path.parent
            with session_options(given, defaults, threads) as options:
                try:
                    return open_session(model, options, self.provider, device_id, tf32)
                except Exception as failure:
                    # Our reader says more about a damaged file than ONNX Runtime does.
                    load(source.path or source.content())
                    cause = reason(failure)
                    raise ModelError(f"ONNX Runtime cannot load the model: {cause}") from None

        # A model that the runtime saves must not point at a copy which is soon gone.
        with session_options(given, {}, threads) as asked:
            may_map = not asked.optimized_model_filepath
        session = source.open(opener, may_map, edit)
        if NAMES[self.provider] not in session.get_providers():
            raise ProviderError(
                f"{NAMES[self.provider]} did not start for this model. Choose the provider 'cpu'."
            )
        return session

    def run(
        self, feeds: Mapping[str, Any] | None = None, outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """Run the model.

        Args:
            feeds: A value for each input, by name: a NumPy array, a list, a number, a `DeviceArray`
                or any array that has DLPack.
            outputs: The names of the outputs to return. The default is all of them.

        Returns:
            A NumPy array for each output, by name.
        """
        names = self.output_names if outputs is None else self._chosen(outputs)
        if self._needs_binding or not self._signature.is_like_last(feeds):
            feeds = self._signature.checked({} if feeds is None else feeds)
            if self._needs_binding or any(type(each) is DeviceArray for each in feeds.values()):
                bound = self._run_bound(feeds, names, "cpu")
                return {name: array.numpy() for name, array in bound.items()}
        try:
            results = self._session.run(
                [self._in_model[n] for n in names], feeds, self._run_options
            )
        except Exception as failure:
            raise self._run_error(failure, feeds) from None
        if self._run_options is not None:
            self._end_first_run()
        return dict(zip(names, results, strict=True))

    def run_on_device(
        self, feeds: Mapping[str, Any] | None = None, outputs: Sequence[str] | None = None
    ) -> dict[str, DeviceArray]:
        """Run the model like `run`, but leave the outputs in the provider's memory.

        Each is a `DeviceArray`, which you can feed again without a copy.
        """
        names = self.output_names if outputs is None else self._chosen(outputs)
        checked = self._signature.checked({} if feeds is None else feeds)
        return self._run_bound(checked, names, self.provider)

    def to_device(self, name: str, value: Any) -> DeviceArray:
        """Copy `value`, a feed for the input `name`, into the provider's memory for many runs."""
        if name not in self._slots:
            hint = suggestion(str(name), self._slots)
            raise UnknownNameError(f"the model has no input named {name!r}. {hint}")
        array = converted(value, self._slots[name])
        if isinstance(array, DeviceArray):
            if array._place == self._place:
                return array
            array = array.numpy()
        try:
            return copied_to(self._place, array)
        except Exception as failure:
            raise RunError(f"cannot put {name!r} on the device: {reason(failure)}") from None

    def _chosen(self, outputs: Sequence[str]) -> tuple[str, ...]:
        if isinstance(outputs, str) or not outputs:
            raise DTypeError(f"outputs must be a list of one or more names, not {outputs!r:.60}.")
        for name in outputs:
            if name not in self.output_names:
                hint = suggestion(str(name), self.output_names)
                raise UnknownNameError(f"the model has no output named {name!r}. {hint}")
        return tuple(dict.fromkeys(outputs))

    def _bindable(self, array: Array | DeviceArray) -> Any:
        if not isinstance(array, DeviceArray):
            return shared_with_host(array)
        is_reachable = array._place in (HOST, self._place)
        return array._value if is_reachable else shared_with_host(array.numpy())

    def _run_bound(
        self,
        feeds: Mapping[str, Any],
        names: Sequence[str],
        device: Provider,
        into: Mapping[str, DeviceArray] | None = None,
    ) -> dict[str, DeviceArray]:
        if self._containers and (found := self._containers.intersection([*feeds, *names])):
            raise RunError(f"{min(found)!r} is not a tensor, so it needs `run` with plain arrays.")
        place = HOST if device == "cpu" else self._place
        try:
            binding = self._session.io_binding()
            # The binding does not keep host arrays alive.
            values = {name: self._bindable(array) for name, array in feeds.items()}
            for name, value in values.items():
                binding.bind_ortvalue_input(name, value)
            for name in names:
                if into and name in into:
                    binding.bind_ortvalue_output(self._in_model[name], into[name]._value)
                else:
                    binding.bind_output(self._in_model[name], *place)
            binding.synchronize_inputs()
            self._session.run_with_iobinding(binding, self._run_options)
            binding.synchronize_outputs()
            arrays = [
                into[name] if into and name in into else DeviceArray(value, place.device_id)
                for name, value in zip(names, binding.get_outputs(), strict=True)
            ]
        except Exception as failure:
            raise self._run_error(failure, feeds) from None
        if self._run_options is not None:
            self._end_first_run()
        results = dict(zip(names, arrays, strict=True))
        # An output that is an input may share its memory, which the caller may free or change.
        for name in feeds.keys() & map(self._in_model.get, names):
            results[name] = self.to_device(name, feeds[name])
        return results

    def _end_first_run(self) -> None:
        self._run_options = None
        trim_heap()

    def _run_error(self, failure: Exception, feeds: Any) -> Error:
        failed = f"ONNX Runtime failed on these feeds: {reason(failure)}"
        if conflict := self._signature.conflict(feeds):
            return FeedError(f"{conflict} {failed}")
        return RunError(f"{failed} Check their sizes and any indices.")

    def __getstate__(self) -> tuple[Source, _Options]:
        if not isinstance(self._options.session_options, Mapping | None):
            raise DTypeError(
                "an onnxruntime.SessionOptions does not pickle. Give session_options as a mapping."
            )
        return self._source, self._options

    def __setstate__(self, state: tuple[Any, _Options]) -> None:
        source, options = state
        Session.__init__(self, source, **options._asdict())

    def __repr__(self) -> str:
        return (
            f"Session(inputs={list(self.input_names)}, outputs={list(self.output_names)}, "
            f"provider={self.provider!r})"
        )
