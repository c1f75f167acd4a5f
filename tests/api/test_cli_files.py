"""The formats of feeds and results, and the files that a command must leave alone."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import numpy_helper

from support.files import cli, contents, dense_model, parse, save_external

X = np.array([[1.5, -2], [3, 4e-7]], np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def echo(declared, feeds, output="y.npy"):
    """Run a model that returns its input."""
    onnx.save(parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"), "echo.onnx")
    return cli("run", "echo.onnx", "-i", feeds, "--provider", "cpu", "-o", output)


def echoed(declared, feeds):
    status, _, err = echo(declared, feeds)
    assert (status, err) == (0, "")
    return np.load("y.npy").tolist()


def test_tensors_safetensors_and_csv_are_feeds():
    onnx.save_tensor(numpy_helper.from_array(X, "x"), "named.pb")
    onnx.save_tensor(onnx.helper.make_tensor("", 1, X.shape, X.ravel()), "nameless.pb")
    safetensors.numpy.save_file({"x": X}, "x.safetensors")
    np.savetxt("x.csv", X, delimiter=",", header="first,second")
    np.savetxt("x.TSV", X, delimiter="\t", header="first, in m\tsecond", comments="")
    for name in ("named.pb", "nameless.pb", "x.safetensors", "x.csv", "x.TSV"):
        assert echoed("float[n, 2]", name) == X.tolist()
    safetensors.numpy.save_file({"x": np.array([1.5], ml_dtypes.bfloat16)}, "half.safetensors")
    assert echoed("float[n]", "half.safetensors") == [1.5]


@pytest.mark.parametrize("output", ["y.pb", "y.safetensors", "y.json", "y.NPZ"])
def test_results_are_what_their_suffix_says_and_feed_again(output):
    x = np.array([[np.nan, np.inf], [-np.inf, 0.1]], np.float32)
    np.save("x.npy", x)
    assert echo("float[n, 2]", "x.npy", output).status == 0
    read = {
        "y.pb": lambda: numpy_helper.to_array(onnx.load_tensor(output)),
        "y.safetensors": lambda: safetensors.numpy.load_file(output)["y"],
        "y.json": lambda: json.loads(Path(output).read_text(), parse_constant=pytest.fail)["y"],
        "y.NPZ": lambda: dict(np.load(output))["y"],
    }
    np.testing.assert_array_equal(np.array(read[output](), np.float32), x)
    np.testing.assert_array_equal(echoed("float[n, 2]", f"x={output}"), x)


def test_the_text_nan_stays_text():
    Path("x.json").write_text('["NaN"]')
    assert echoed("string[n]", "x.json") == ["NaN"]


@pytest.mark.parametrize("output", ["y.csv", "y.txt", "y"])
def test_an_unknown_suffix_for_results_lists_the_known_ones(output):
    np.save("x.npy", X)
    status, _, err = echo("float[n, 2]", "x.npy", output)
    assert status == 2 and ".npz, .npy, .json, .pb, .safetensors" in err
    assert not os.path.exists(output)


@pytest.mark.parametrize(
    ("declared", "data", "expected"),
    [
        ("float[n, 2]", b'\xef\xbb\xbf"1.5", -2\r\n\r\n3,4\r\n,\r\n', [[1.5, -2], [3, 4]]),
        ("float[n, 2]", "größe,b\n1,2".encode("cp1252"), [[1, 2]]),
        ("float[n, 1]", "1\n2\n".encode("utf-16"), [[1], [2]]),
        ("float[n]", b"1,2,3", [1, 2, 3]),
        ("float[n]", b"inf\n2\n3", [np.inf, 2, 3]),
        ("float[n]", b"7", [7]),
        ("float", b"7\n", 7),
        ("int64[n]", b"9007199254740993\n-1", [2**53 + 1, -1]),
        ("float[n, 2]", b"a;b\n1.5;2.125\n", [[1.5, 2.125]]),
        ("float[n, 2]", b"1.5\t-2\n3\t4\n", [[1.5, -2], [3, 4]]),
        ("float[n, 2]", b"a,b,\n1,\t2,\n", [[1, 2]]),
        ("float[n, 2]", b"0,1\n2,3\n", [[0, 1], [2, 3]]),
        ("float[n, 2]", b"0.0,1\n2.5,3.5\n", [[0, 1], [2.5, 3.5]]),
        ("float[n]", b"0\n0.5\n1\n", [0, 0.5, 1]),
    ],
    ids=range(14),
)
def test_csv_as_people_save_it(declared, data, expected):
    Path("x.csv").write_bytes(data)
    assert echoed(declared, "x.csv") == expected


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("x.csv", b"1,5;2,5\n", "line 1 of 'x.csv' has '1,5' in column 1"),
        ("x.csv", b"1,5\t2,5\n", "'1,5' in column 1"),
        ("x.csv", b"1;2\n1.200;3\n", "line 2 of 'x.csv' has '1.200', whose point"),
        ("x.csv", b"1,2\n#N/A,#N/A\n", "line 2"),
        ("x.csv", b"NA,NA\n1,2\n", "line 1"),
        ("x.csv", b"1,2\n3,\n", "'' in column 2"),
        ("x.csv", b",a\n0,2\n", "'' in column 1"),
        ("x.csv", b"1,2\n3\n", "same length"),
        ("x.csv", b"a,b\n", "no row"),
        ("x.csv", b"level\n1,5\n2,25\n", "2 numbers, and its header 1"),
        ("x.csv", b"a,b,c\n1,5\n", "2 numbers, and its header 3"),
        ("x.csv", b"0,1\n0.5,7\n2.0,8\n", "header=False"),
        ("x.tsv", b"0\t1\n0.5\t1e-05\n", "header=False"),
        ("x.tsv", b"1,5\n2,25\n", "'1,5' in column 1"),
        ("x.txt", b"1,2\n", "as JSON"),
        ("x.pb", dense_model().SerializeToString(), "cannot read feeds"),
        ("x.pb", numpy_helper.from_array(X).SerializeToString()[:-3], "cannot read feeds"),
        ("x.safetensors", safetensors.numpy.save({"x": X})[:-3], "cannot read feeds"),
    ],
    ids=range(18),
)
def test_unclear_feeds_are_refused(name, data, cause):
    Path(name).write_bytes(data)
    status, _, err = echo("float[n, 2]", name)
    assert status == 2 and cause in err


@pytest.mark.parametrize(
    ("location", "command"),
    [
        ("m.data", "run m.pb -i x.npy -o m.pb"),
        ("m.data", "run m.pb -i x.npy -o m.data"),
        ("m.data", "run m.pb -i x.npy -o x.npy"),
        ("m.data", "run m.pb -i x=link.npy -o ./x.npy"),
        ("w.safetensors", "run m.pb -i x.npy -o w.safetensors"),
        ("m.data", "grad m.pb -o m.data"),
        ("m.data", "train-step m.pb --loss mse -o m.data"),
        ("step.safetensors", "train-step m.pb --loss mse -o step.onnx"),
    ],
)
def test_no_output_replaces_a_file_that_is_read(location, command, folder):
    save_external(dense_model(), folder / "m.pb", location)
    np.save("x.npy", np.ones((1, 32)))
    os.symlink("x.npy", "link.npy")
    before = contents(folder)
    status, _, err = cli(*command.split())
    assert status == 2 and "which this command reads" in err
    assert contents(folder) == before


@pytest.mark.parametrize("command", ["run m.onnx -i x.npy", "grad m.onnx"])
def test_data_that_only_an_attribute_reads_is_safe_too(command, folder):
    model = parse("g (float[2] x) => (float[2] y) { c = Constant()  y = Mul(x, c) }")
    value = onnx.helper.make_attribute("value", numpy_helper.from_array(X[0], "c"))
    model.graph.node[0].attribute.append(value)
    options = {"location": "c.pb", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, "m.onnx", save_as_external_data=True, **options)
    np.save("x.npy", X[0])
    assert cli(*command.split(), "-o", "c.pb").status == 2
    assert Path("c.pb").read_bytes() == X[0].tobytes()


def test_a_failed_allocation_says_that_memory_ran_out():
    model = parse("g (int64[1] n) => (float[m] y) { y = ConstantOfShape(n) }")
    onnx.save(model, "huge.onnx")
    np.save("n.npy", [2**55])
    status, _, err = cli("run", "huge.onnx", "-i", "n.npy", "--provider", "cpu")
    assert status == 2 and "memory ran out" in err
