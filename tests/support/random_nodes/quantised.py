"""Quantised operators. The zero point of a quantised result is the input `zero`."""

import numpy as np

from support.arrays import normal, uniform
from support.random_nodes import images
from support.random_nodes.draws import MICROSOFT, makes


def _steps(d, dtype, *shape):
    # Seven bits, as pairs of wider products saturate in the kernels for AVX2.
    return d.integers(*((0, 127) if dtype == "uint8" else (-63, 63)), *shape, dtype=dtype)


def _operand(d, name, dtype, shape, count=()):
    own = {"": _steps(d, dtype, *shape), "_scale": uniform(0.01, 0.03, *count)}
    return {name + key: x for key, x in {**own, "_zero": _steps(d, dtype, *count)}.items()}


def _result(d, dtype):
    return {"scale": uniform(0.03, 0.1), "zero": _steps(d, dtype)}


def _dtype(d):
    return d.pick("uint8", "int8")


@makes("QuantizeLinear DequantizeLinear")
@makes("QuantizeLinear DequantizeLinear", MICROSOFT)
def _linear(d):
    x, dtype, block = d.tensor(1, empty=False), _dtype(d), d.pick(None, None, 2, 3)
    shape, axis = list(x.shape), d.axis(x.ndim)
    shape[axis] = -(-shape[axis] // (block or 1))
    shape = shape if block else d.pick([], [1], [shape[axis]])
    x = _steps(d, dtype, *x.shape) if d.op_type == "DequantizeLinear" else x
    # One zero point for all lets the test undo it.
    zero = np.full(shape, 7, dtype) if x.dtype == "float32" else _steps(d, dtype, *shape)
    inputs = {"x": x, "scale": uniform(0.01, 0.1, *shape), "zero": d.maybe(zero)}
    return inputs, {"axis": axis, "block_size": block}


@makes("DynamicQuantizeLinear")
def _dynamic(d):
    return [abs(d.tensor(1, empty=False))], {"outputs": 3}


def _factors(d):
    (m, k, n), batch = d.sizes(3), d.shape(0, 1, empty=False)
    a = _operand(d, "a", "uint8", [*batch, m, k])
    return a, _operand(d, "b", _dtype(d), [*d.pick([], batch), k, n], d.pick([], [n])), n


@makes("MatMulInteger")
def _matmul_integer(d):
    a, b, _ = _factors(d)
    return [a["a"], b["b"], d.maybe(a["a_zero"]), d.maybe(b["b_zero"])], {}


@makes("QLinearMatMul")
def _linear_matmul(d):
    a, b, _ = _factors(d)
    return {**a, **b, **_result(d, "uint8")}, {}


@makes("MatMulIntegerToFloat DynamicQuantizeMatMul", MICROSOFT)
def _matmul_to_float(d):
    a, b, n = _factors(d)
    optional = [d.maybe(b["b_zero"]), d.maybe(normal(n))]
    if d.op_type == "DynamicQuantizeMatMul":
        return [normal(*a["a"].shape), b["b"], b["b_scale"], *optional], {}
    a_scale = d.pick(a["a_scale"], a["a_scale"], uniform(0.01, 0.03, *a["a"].shape[:-1], 1))
    return [a["a"], b["b"], a_scale, b["b_scale"], d.maybe(a["a_zero"]), *optional], {}


@makes("QGemm", MICROSOFT)
def _gemm(d):
    (m, k, n), attrs = d.sizes(3), {"alpha": d.number(0.5), "transA": d.flag(), "transB": d.flag()}
    a = _operand(d, "a", "uint8", [k, m] if attrs["transA"] else [m, k])
    b = _operand(d, "b", _dtype(d), [n, k] if attrs["transB"] else [k, n], d.pick([], [n]))
    bias = d.maybe(d.integers(-999, 999, *d.broadcastable([m, n]), dtype="int32"))
    return {**a, **b, "bias": bias, **d.pick({}, _result(d, "uint8"))}, attrs


def _channels_last(x):
    return np.moveaxis(x, 1, -1).copy()


@makes("ConvInteger QLinearConv")
@makes("QLinearConv", MICROSOFT)
def _conv(d):
    (x, w, bias), attrs = images.conv(d)
    x = _operand(d, "x", "uint8", x.shape)
    if d.op_type == "ConvInteger":
        w = _operand(d, "w", "uint8", w.shape)
        return [x["x"], w["w"], d.maybe(x["x_zero"]), d.maybe(w["w_zero"])], attrs
    count = len(w)
    w = {**_operand(d, "w", _dtype(d), w.shape), "w_scale": uniform(0.002, 0.01, d.pick(1, count))}
    if d.domain and d.flag():
        x["x"], attrs["channels_last"] = _channels_last(x["x"]), 1
    bias = None if bias is None else np.int32(bias * 999)
    return {**x, **w, **_result(d, "uint8"), "bias": bias}, attrs


@makes("QLinearAdd QLinearMul QLinearWhere QLinearConcat", MICROSOFT)
def _binary(d):
    dtype, shape = _dtype(d), d.shape(1, empty=False)
    if d.op_type == "QLinearConcat":
        parts = {**_operand(d, "a", dtype, shape), **_operand(d, "b", dtype, shape)}
        return {**_result(d, dtype), **parts}, {"axis": d.axis(len(shape))}
    a, b = (_operand(d, name, dtype, d.broadcastable(shape)) for name in "ab")
    condition = {"condition": normal(*shape) > 0} if d.op_type == "QLinearWhere" else {}
    return {**condition, **a, **b, **_result(d, dtype)}, {}


@makes("QLinearSigmoid QLinearLeakyRelu QLinearSoftmax", MICROSOFT)
def _unary(d):
    dtype, shape = _dtype(d), d.shape(1, empty=False)
    attrs = {"QLinearLeakyRelu": {"alpha": d.number()}}
    attrs["QLinearSoftmax"] = {"axis": d.axis(len(shape)), "opset": d.pick(11, 13)}
    result = {"scale": np.float32(1 / 256), "zero": np.array(np.iinfo(dtype).min, dtype)}
    result = d.pick(result, _result(d, dtype))
    return {**_operand(d, "x", dtype, shape), **result}, attrs.get(d.op_type, {})


@makes("QLinearAveragePool QLinearGlobalAveragePool", MICROSOFT)
def _pool(d):
    (x,), attrs = images.pool(d)
    known = "kernel_shape strides pads auto_pad ceil_mode count_include_pad"
    attrs = {} if "Global" in d.op_type else {name: attrs.get(name) for name in known.split()}
    attrs["channels_last"], dtype = d.flag(), _dtype(d)
    shape = (_channels_last(x) if attrs["channels_last"] else x).shape
    return {**_operand(d, "x", dtype, shape), **_result(d, dtype)}, attrs


@makes("MatMulNBits", MICROSOFT)
def _matmul_n_bits(d):
    bits, size, k, n = d.pick(2, 4, 4, 8), d.pick(16, 32), d.pick(16, 40, 64, 70), d.randint(1, 3)
    blocks = -(-k // size)
    packed = d.integers(0, 255, n, blocks, size * bits // 8, dtype="uint8")
    zeros = d.integers(0, 255, n, -(-blocks * bits // 8), dtype="uint8")
    groups = d.pick(None, None, d.integers(0, blocks - 1, k, dtype="int32"))
    optional = [d.pick(None, zeros, uniform(0, 3, n, blocks)), groups, d.maybe(normal(n))]
    inputs = [normal(*d.shape(1, 2), k), packed, normal(n, blocks), *optional]
    return inputs, {"K": k, "N": n, "bits": bits, "block_size": size}


@makes("GatherBlockQuantized", MICROSOFT)
def _gather_blocks(d):
    bits, size, rows, blocks = d.pick(2, 4, 8), d.pick(16, 32), *d.sizes(2)
    data = d.integers(0, 255, rows, blocks * size * bits // 8, dtype="uint8")
    zeros = d.maybe(d.integers(0, 255, rows, -(-blocks * bits // 8), dtype="uint8"))
    inputs = [data, d.integers(-rows, rows - 1, *d.shape(0, 2)), normal(rows, blocks), zeros]
    return inputs, {"bits": bits, "block_size": size, "quantize_axis": d.pick(None, 1, -1)}


@makes("MatMulBnb4", MICROSOFT)
def _matmul_bnb4(d):
    size, k, n, transposed = d.pick(16, 32), d.pick(5, 16, 40), d.randint(1, 4), d.flag()
    packed, scales = d.integers(0, 255, -(-n * k // 2), dtype="uint8"), normal(-(-n * k // size))
    attrs = {"K": k, "N": n, "block_size": size, "quant_type": d.flag(), "transB": transposed}
    return [normal(*d.shape(1, 2), k if transposed else n), packed, scales], attrs


@makes("QAttention", MICROSOFT)
def _attention(d):
    batch, heads, tokens, width, past = d.sizes(5, 1, 3)
    past, columns = past * d.flag(), 3 * heads * width
    x = _operand(d, "x", "uint8", [batch, tokens, 5])
    w = _operand(d, "w", _dtype(d), [5, columns], d.pick((), [columns]))
    inputs = {"x": x["x"], "w": w["w"], "bias": normal(columns)}
    inputs.update(x_scale=x["x_scale"], w_scale=w["w_scale"] / 2)
    ends = d.integers(1, past + tokens, batch, dtype="int32")
    inputs["mask"] = d.pick(None, ends, np.int32(np.arange(past + tokens) < ends[:, None]))
    inputs.update(x_zero=x["x_zero"], w_zero=w["w_zero"])
    inputs["past"] = normal(2, batch, heads, past, width) if past else None
    attrs = {"num_heads": heads, "unidirectional": d.flag(), "scale": d.number(0.1, 1)}
    return inputs, {**attrs, "outputs": 2 if past else d.pick(1, 2)}


@makes("QEmbedLayerNormalization", MICROSOFT)
def _embedding(d):
    (batch, tokens), has_segments, dtype = d.sizes(2), d.flag(), _dtype(d)
    ids = [d.integers(0, high, batch, tokens, dtype="int32") for high in (4, 1, 1)]
    parts = [list(_operand(d, "", dtype, n).values()) for n in ([5, 4], [6, 4], [2, 4], [4], [4])]
    if not has_segments:
        ids[1], parts[2] = None, [None] * 3
    tables, scales, zeros = zip(*parts, strict=True)
    d.listings = "x2", "x3", "x4", "x5", "x6"
    inputs = [*ids[:2], *tables, d.maybe(ids[2]), *scales, *zeros]
    return inputs, {"epsilon": d.number(0.01, 1), "outputs": 2}
