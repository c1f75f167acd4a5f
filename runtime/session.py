"""Running a model on ONNX Runtime."""

from typing import Any

from ..export.model import to_onnx


class Session:
    def __init__(self, model: Any, provider: str = "auto") -> None:
        import onnxruntime

        self._session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())

    def run(self, feeds: Any) -> dict[str, Any]:
        names = [output.name for output in self._session.get_outputs()]
        needed = {each.name: feeds[each.name] for each in self._session.get_inputs()}
        return dict(zip(names, self._session.run(None, needed), strict=True))
