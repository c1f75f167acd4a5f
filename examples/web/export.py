"""Write the model that index.html runs: a function of points, its gradient and its Hessian.

cd examples/web && npm install && python export.py && python -m http.server --bind 127.0.0.1
"""

import onnxgrad as og

g = og.Graph()
points = g.input("points", "float32", ["n", 2])
x, y = points[:, 0], points[:, 1]
value = og.sin(x * y) + x * x
outputs = {
    "value": value,
    "gradient": og.grad(value, points),
    "hessian": og.hessian(value, points, batched=True),
}
og.save(outputs, "derivatives.onnx")
