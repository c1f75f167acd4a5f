"""A random node of every operator, as a called model, under each transform.

The reference is the node's own gradient, which other tests hold to finite differences.
"""

import copy
import itertools

import numpy as np
import pytest

import onnxgrad as og
from support.random_nodes.draws import MAKERS, random_node
from support.running import assert_close_overall, run_model

pytestmark = pytest.mark.filterwarnings("ignore:.*does not depend on")

# Their results differ from run to run, or have sizes that depend on the values.
UNREPEATABLE = ("Random", "Bernoulli", "Multinomial", "Dropout", "Range", "OneHot", "Unique")
MOST_DRAWS, MOST_ELEMENTS = 30, 200


def run(tensors, feeds):
    return run_model(og.to_onnx({f"result{i}": t for i, t in enumerate(tensors)}), feeds)


def flattened(outputs):
    return og.concatenate([og.flatten(y) for y in outputs.values() if y.dtype.kind == "f"])


def joined(outputs):
    floats = [y for y in outputs.values() if y.dtype.kind == "f"]
    return og.concatenate([og.flatten(og.sin(y)) for y in floats])


def assert_near(actual, expected):
    # The inputs are of size 1, and a result may be all rounding.
    assert actual.shape == expected.shape
    assert_close_overall(np.append(actual, 1), np.append(expected, 1), 1e-3)


def dense(matrix, values):
    filled = np.zeros(matrix.shape)
    filled[matrix.rows, matrix.columns] = values
    return filled


def floats_of(feeds):
    settings = ("scales", "roi")
    return [
        name
        for name, x in feeds.items()
        if x.dtype == np.float32 and x.size <= MOST_ELEMENTS and name not in settings
    ]


def draws(key):
    """Models with a finite gradient in one input: at its feed, and at nine tenths of that."""
    for seed in range(MOST_DRAWS):
        node, dynamic = random_node(*key, seed)
        model, feeds = node.model(dynamic)
        if not (names := floats_of(feeds)):
            continue
        name = names[seed % len(names)]
        items = np.stack([feeds[name], feeds[name] * np.float32(0.9)])
        try:
            # A kernel may write over its inputs.
            run_model(model, copy.deepcopy(feeds), optimize=False)
        except Exception:  # ONNX Runtime rejects some random nodes.
            continue
        f = og.load(model, straight_through=True)
        if not any(y.dtype.kind == "f" for y in f.outputs.values()):
            continue
        try:
            slope = og.grad(joined(f.outputs), f[name])
        except (og.NotDifferentiableError, og.UnknownRankError):
            continue
        slopes = np.stack([run([slope], {**feeds, name: item})[0] for item in items])
        if np.isfinite(slopes).all():
            yield model, feeds, name, items, slopes


def check(model, feeds, name, items, slopes):
    f = og.load(model, straight_through=True)

    def called(x):
        return joined(f(**{**feeds, name: x}))

    g = og.Graph()
    x = g.input("x", "float32", items.shape[1:])
    xs = g.input("xs", "float32", [None, *items.shape[1:]])
    given = {"x": items[0], "xs": items}
    scanned = og.scan(lambda state, item: (state, called(item)), og.zeros([]), xs)[1]
    routes = [
        og.vmap(lambda item: og.grad(called(item), item))(xs),
        og.grad(og.vmap(called)(xs), xs),
        og.grad(scanned, xs),
        og.grad(scanned, xs, recompute=True),
    ]
    for route in routes:
        assert_near(run([route], given)[0], slopes)

    y = called(x)
    jacobian, hessian = og.sparse_jacobian(y, x), og.sparse_hessian(y, x)
    first, second = run([jacobian.values, hessian.values], given)
    assert_near(dense(jacobian, first).sum(0).reshape(x.shape), slopes[0])
    whole, trace = run([og.hessian(og.sum(y), x), og.laplacian(og.sum(y), x)], given)
    assert_near(dense(hessian, second), whole.reshape(hessian.shape))
    assert_near(trace, np.trace(whole.reshape(hessian.shape)))

    wide = og.load(model, dtype="float64", straight_through=True)
    given = {key: np.asarray(a, wide[key].dtype) for key, a in feeds.items()}
    # The sine of a large or rounded value differs between dtypes, so both get one cotangent.
    values = run([flattened(f.outputs)], feeds)[0].astype(np.float64)
    y = flattened(wide.outputs)
    wide_values, slope = run([y, og.grad(y * np.cos(values), wide[name])], given)
    # A mean of no samples is NaN in both.
    assert np.array_equal(np.isnan(wide_values), np.isnan(values))
    assert_near(wide_values[~np.isnan(values)], values[~np.isnan(values)])
    assert_near(slope, slopes[0])


KEYS = [key for key in MAKERS if not any(word in key[1] for word in UNREPEATABLE)]


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        pytest.param(KEYS[::5], 1, id="sample"),
        pytest.param(KEYS, 8, id="all", marks=pytest.mark.sweep),
    ],
)
def test_the_transforms_agree_with_the_gradient(keys, count):
    compared = 0
    for key in keys:
        for drawn in itertools.islice(draws(key), count):
            try:
                check(*drawn)
            except Exception as error:
                error.add_note(f"{key} in {drawn[2]}: {drawn[0].graph.node[0]}")
                raise
            compared += 1
    # The others have no float input or no float output.
    assert compared > 0.7 * count * len(keys)
