"""One small network, as each of ONNX Runtime's quantisers writes it with each of its options."""

import itertools
import logging

import numpy as np
import onnx
from onnx import numpy_helper

import onnxgrad as og
from support.files import parse
from support.running import run, run_model

# Every matrix has over 4 kB even in 2 bits, from where a derivative unpacks it late.
_SHAPES = {
    "kernel": (128, 32, 2, 2),
    "table": (160, 128),
    "first": (128, 160),
    "bias": (160,),
    "second": (128, 160),
    "third": (128, 128),
}
_NETWORK = """net (float[n, 32, 2, 2] x, int64[n] ids) => (float[n, 128] y) {
    image = Conv(x, kernel)  features = Flatten(image)  words = Gather(table, ids)
    joined = Add(features, words)  product = MatMul(joined, first)  sum = Add(product, bias)
    hidden = Sigmoid(sum)  mixed = Gemm<transB = 1>(hidden, second)  y = MatMul(mixed, third)
}"""


def network(opset):
    """The float model, and feeds for it."""
    rng, model = np.random.default_rng(0), parse(_NETWORK, opset)
    del model.opset_import[1:]
    for name, shape in _SHAPES.items():
        array = np.float32(rng.uniform(-0.15, 0.15, shape))
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model, {"x": np.float32(rng.normal(size=(8, 32, 2, 2))), "ids": np.arange(8)}


def _grid(kind, **choices):
    rows = itertools.product(*choices.values())
    return [{"kind": kind, **dict(zip(choices, row, strict=True))} for row in rows]


_BOTH = False, True
_EIGHT = [("QUInt8", "QInt8"), ("QUInt8", "QUInt8"), ("QInt8", "QInt8")]
_OTHERS = [("QUInt16", "QInt8"), ("QInt16", "QInt16"), ("QUInt16", "QUInt16")]
_OTHERS += [("QUInt8", "QInt4"), ("QUInt8", "QUInt4"), ("QUInt16", "QInt4")]
_OPSETS = 17, 19, 21, 23
SETTINGS = [
    *_grid("dynamic", opset=_OPSETS, weights=["QInt8", "QUInt8"], per_channel=_BOTH),
    *_grid("static", opset=_OPSETS, form=["QDQ", "QOperator"], types=_EIGHT, per_channel=_BOTH),
    *_grid("static", opset=_OPSETS, form=["QDQ"], types=_OTHERS, per_channel=_BOTH),
    *_grid("static", opset=[19, 21], form=["QDQ"], types=[("QFLOAT8E4M3FN",) * 2], per_channel=[0]),
    *_grid("static", opset=[17, 21], form=["QDQ"], types=_EIGHT[:1], per_channel=_BOTH, pairs=[1]),
    *_grid("blocks", opset=[17, 21], form=["QOperator"], bits=[2, 4, 8], symmetric=_BOTH),
    *_grid("blocks", opset=[17, 21, 23], form=["QDQ"], bits=[4], symmetric=_BOTH),
    *_grid("blocks", opset=[21], form=["QOperator"], bits=[4], symmetric=_BOTH, tables=[1]),
    *_grid("bnb4", opset=[17, 21], code=["FP4", "NF4"]),
]


def _dynamic(source, path, feeds, weights, per_channel):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(source, path, weight_type=QuantType[weights], per_channel=per_channel)


def _static(source, path, feeds, form, types, per_channel, pairs=False):
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    method = "Distribution" if "FLOAT8" in types[0] else "MinMax"
    q.quantize_static(
        source,
        path,
        Reader(),
        q.QuantFormat[form],
        per_channel=per_channel,
        activation_type=q.QuantType[types[0]],
        weight_type=q.QuantType[types[1]],
        calibrate_method=q.CalibrationMethod[method],
        extra_options={"AddQDQPairToWeight": bool(pairs)},
    )


def _blocks(source, path, feeds, form, bits, symmetric, tables=False):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization import matmul_nbits_quantizer as q

    operators = ("MatMul", "Gather") if tables else ("MatMul",)
    options = {"quant_format": QuantFormat[form], "op_types_to_quantize": operators, "bits": bits}
    config = q.DefaultWeightOnlyQuantConfig(32, symmetric, **options)
    quantiser = q.MatMulNBitsQuantizer(onnx.load(source), algo_config=config)
    quantiser.process()
    onnx.save(quantiser.model.model, path)


def _bnb4(source, path, feeds, code):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantiser = MatMulBnb4Quantizer(onnx.load(source), getattr(MatMulBnb4Quantizer, code), 32)
    quantiser.process()
    onnx.save(quantiser.model.model, path)


def quantised(folder, kind, opset, **options):
    """The float model, the quantised one, and feeds."""
    model, feeds = network(opset)
    onnx.save(model, folder / "float.onnx")
    quantise = {"dynamic": _dynamic, "static": _static, "blocks": _blocks, "bnb4": _bnb4}[kind]
    logging.disable(logging.WARNING)
    try:
        quantise(folder / "float.onnx", folder / "quantised.onnx", feeds, **options)
    finally:
        logging.disable(logging.NOTSET)
    return model, onnx.load(folder / "quantised.onnx"), feeds


def assert_differentiates(folder, **setting):
    """The gradient is near the float model's, and the runtime's optimizer changes nothing."""
    exact, model, feeds = quantised(folder, **setting)
    seed = np.float32(np.random.default_rng(1).normal(size=(8, 128)))

    def derivatives(source, optimize):
        g = og.load(source, straight_through=True)
        first = og.grad(g["y"], g["x"], seed)
        return run([g["y"], first, og.grad(first**2, g["x"])], feeds, optimize=optimize)

    def distance(a, b):
        return np.linalg.norm(a - b) / np.linalg.norm(b)

    plain = derivatives(model, False)
    assert distance(plain[0], run_model(model, feeds, optimize=False)[0]) < 1e-3
    assert all(distance(a, b) < 1e-2 for a, b in zip(derivatives(model, True), plain, strict=True))
    # That is the error of the weights themselves.
    assert distance(plain[1], derivatives(exact, True)[1]) < (
        0.6 if setting.get("bits") == 2 else 0.2
    )
