"""What differentiating itself costs: time against graph size, against onnx-ad, and node counts."""

import argparse
import gc
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from mlp import MlpGradient
from networks import EMBEDDINGS, minilm_path
from onnx import helper
from potential import MODEL
from workload import TARGET

import onnxgrad as og


def chain(length):
    """Tanh, a product with a weight and a residual sum, over and over."""
    nodes, value = [], "x"
    for i in range(length // 3):
        nodes += [
            helper.make_node("Tanh", [value], [f"t{i}"]),
            helper.make_node("Mul", [f"t{i}", "w"], [f"m{i}"]),
            helper.make_node("Add", [f"m{i}", value], [f"h{i}"]),
        ]
        value = f"h{i}"
    x, y = ([helper.make_tensor_value_info(name, 1, [4, 8])] for name in ("x", value))
    weight = onnx.numpy_helper.from_array(np.full(8, -0.01, np.float32), "w")
    graph = helper.make_graph(nodes, "chain", x, y, [weight])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def our_gradient(model):
    g = og.load(model)
    (y,) = g.outputs.values()
    return og.to_onnx({"y": y, "grad_x": og.grad(y, g["x"])})


def seconds(function, repeats):
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return statistics.median(times)


def scaling(lengths):
    import onnx_ad

    print("| Nodes | onnxgrad, s | x the row before | onnx-ad, s |\n|---|---|---|---|")
    before = None
    for length in lengths:
        model, repeats = chain(length), 3 if length < 10**5 else 1
        ours = seconds(lambda model=model: our_gradient(model), repeats)
        theirs = seconds(lambda model=model: onnx_ad.reverse(model, layout="onnx"), repeats)
        growth = f"{ours / before:.1f}" if before else ""
        print(f"| {length:,} | {ours:.3g} | {growth} | {theirs:.3g} |", flush=True)
        before = ours


def minilm():
    import onnxruntime

    def file_to_file():
        g = og.load(path)
        y = g["last_hidden_state"]
        with tempfile.TemporaryDirectory() as folder:
            og.save({y.name: y, "gradient": og.grad(y, g[EMBEDDINGS])}, Path(folder, "out.onnx"))

    path, options = minilm_path(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    turns = [(file_to_file, lambda: onnxruntime.InferenceSession(path, options))] * 3
    ours, loading = np.median([[seconds(each, 1) for each in turn] for turn in turns], axis=0)
    print(f"\nMiniLM, file to gradient file: {ours:.2f} s, {ours / loading:.1f} times the", end=" ")
    print(f"{loading:.2f} s that ONNX Runtime takes to load it")


def node_counts():
    def count(**outputs):
        return len(og.to_onnx(outputs, target=TARGET).graph.node)

    g = og.load(MODEL)
    energy, pos = g["energy"], g["pos"]
    forces = count(energy=energy, forces=og.grad(energy, pos))
    product = count(energy=energy, product=og.hvp(energy, pos, g.input_like("vector", pos)))
    print(f"\nNodes of the potential with its forces: {forces}; with its HVP: {product}")
    saved = og.load(og.to_onnx({"energy": energy, "forces": og.grad(energy, pos)}, target=TARGET))
    second = count(**saved.outputs, second=og.grad(saved["forces"], saved["pos"]))
    print(f"With a second gradient, taken from the file of the forces: {second}")
    g = og.load(MlpGradient(3, 64, 1).model())
    result, counts = g["y"], []
    for _ in range(6):
        result = og.grad(result, g["x"])
        counts.append(count(result=result))
    print(f"Nodes of the MLP at orders 1 to 6: {counts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", nargs="+", type=int, default=[5_000, 50_000, 500_000])
    scaling(parser.parse_args().nodes)
    minilm()
    node_counts()
