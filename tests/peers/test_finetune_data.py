"""`finetune` on tables, pictures and texts, against the same rows as arrays."""

import json
from pathlib import Path

import numpy as np
import pytest

import onnxgrad as og
from support.finetuning import drawn, points, save_classifier, save_model, tune

pytestmark = pytest.mark.peers


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_trains_like(data, arrays, **options):
    wanted = [record["loss"] for record in tune(arrays, "arrays.onnx")]
    assert [record["loss"] for record in tune(data, **options)] == pytest.approx(wanted, 1e-5)
    assert not Path("out.onnx.run/cache").exists()


def table_lines(separator=","):
    x, target = points().values()
    rows = [[i, *row, ["ant", "bee", "cat"][target[i]], "a note"] for i, row in enumerate(x)]
    return [separator.join(map(str, row)) for row in [["", *"abcd", "label", "note"], *rows]]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(table_lines()).encode(),
        "\r\n".join([*table_lines(";"), ";;;;;;", ""]).encode("utf-8-sig"),
        "\n\n".join(table_lines(", ")).encode("utf-16"),
    ],
    ids=["plain", "spreadsheet", "spaced"],
)
def test_a_csv_file_as_it_is_saved(content):
    save_classifier()
    Path("data [1].csv").write_bytes(content)
    assert_trains_like("data [1].csv", points())


@pytest.mark.parametrize(
    "line, message",
    [
        ("7,1,2,n/a,4,ant,", r"row 7 .*'c' is 'n/a'"),
        ("7,1,,3,4,ant,", r"row 7 .*'b' is empty"),
        ("7,1,2,3,4,,", r"row 7 .*'label' is empty"),
        ("7,1,5,2,3,4,ant,", "line 9"),
    ],
)
def test_a_bad_cell_is_named(line, message):
    save_classifier()
    Path("data.csv").write_text("\n".join([*table_lines()[:8], line, *table_lines()[9:]]))
    with pytest.raises(og.Error, match=message):
        tune("data.csv")


def test_decimal_commas_and_a_broken_line_of_json_are_named():
    save_classifier()
    Path("data.csv").write_text("\n".join(table_lines(";")).replace(".", ","))
    with pytest.raises(og.Error, match=r"row 0 .*'a' is '0,34"):
        tune("data.csv")
    Path("data.jsonl").write_text(
        '{"x": [1, 2, 3, 4], "label": 1}\n\n{"x": [1, 2, 3, 4], label: 1}'
    )
    with pytest.raises(og.Error, match="line 3 is not valid JSON"):
        tune("data.jsonl")


def test_a_key_that_only_a_late_row_has_is_left_alone():
    save_classifier()
    pairs = zip(*(array.tolist() for array in points().values()), strict=True)
    rows = [{"x": x, "target": target, "note": "long " * 8000} for x, target in pairs]
    rows[-1]["late"] = True
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert_trains_like("data.jsonl", points())


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "datasets", "formatted", "torch"])
def test_other_tables_and_datasets(kind):
    import datasets
    import torch

    save_classifier()
    table = datasets.Dataset.from_dict(points())
    table.to_parquet("data.parquet")
    table.to_json("data.jsonl")
    tensors = torch.utils.data.TensorDataset(*map(torch.from_numpy, points().values()))
    kinds = {"datasets": table, "formatted": table.with_format("torch"), "torch": tensors}
    assert_trains_like(kinds.get(kind, f"data.{kind}"), points())


@pytest.mark.parametrize("kind", ["folder", "metadata", "datasets"])
def test_pictures_are_resized_and_scaled_as_the_model_says(kind, capsys):
    import datasets
    from PIL import Image

    save_model(
        "m.onnx",
        "(float[1, 4, 6, 3] pixels) => (float[1, 3] y)",
        "flat = Flatten(pixels)  y = MatMul(flat, w)",
        **drawn(w=(72, 3)),
    )
    config = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3, "resample": 2}
    Path("preprocessor_config.json").write_text(json.dumps(config))
    rng, paths = np.random.default_rng(0), [f"photos/{'abc'[i // 3]}/{i}.PNG" for i in range(9)]
    for number, path in enumerate(map(Path, paths)):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(rng.integers(0, 256, (9 + number, 7, 3), np.uint8))
        picture.convert(["RGB", "L", "P"][number % 3]).save(path)
    Path("photos/a/._0.PNG").write_text("what macOS leaves")
    Path("photos/a/Thumbs.db").write_text("what Windows leaves")
    resized = [Image.open(path).convert("RGB").resize((6, 4), Image.BILINEAR) for path in paths]
    pixels, labels = (np.float32(resized) / 255 - config["image_mean"]) / 0.5, np.arange(9) // 3
    data = "photos"
    if kind == "metadata":
        lines = [f"{path[7:]},{label}" for path, label in zip(paths, labels, strict=True)]
        Path("photos/metadata.csv").write_text("\n".join(["file_name,label", *lines]))
    elif kind == "datasets":
        data = datasets.Dataset.from_dict({"photo": paths, "label": labels})
        data = data.cast_column("photo", datasets.Image())
    assert_trains_like(data, {"pixels": pixels, "target": labels})
    assert "resized to 4x6 and scaled as (pixel - [25.5, 51.0, 76.5])" in capsys.readouterr().out
    if kind == "folder":
        Path("preprocessor_config.json").unlink()
        plain = np.float32([Image.open(path).convert("RGB").resize((6, 4)) for path in paths]) / 255
        wanted = tune({"pixels": plain, "target": labels}, "plain.onnx")
        assert tune(data, "default.onnx")[0]["loss"] == pytest.approx(wanted[0]["loss"], 1e-5)
        assert "(pixel - 0) / 255, from the default" in capsys.readouterr().out
        Path(paths[4]).write_bytes(Path(paths[4]).read_bytes()[:60])
        with pytest.raises(og.Error, match=r"photos/b/4\.PNG"):
            tune(data, "other.onnx")


WORDS = ["<pad>", "<end>", "user", "assistant", "system", "a", "b", "c"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% generation %}{{ m.content }} <end> {% endgeneration %}"
    "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)


def chat(*texts):
    return [{"role": ["user", "assistant"][i % 2], "content": t} for i, t in enumerate(texts)]


@pytest.mark.parametrize(
    "rows, spelt",
    [
        ([{"text": "a b c", "label": 1}, {"text": "c a", "label": 0}], ["A B C", "C A"]),
        (
            [{"prompt": "a b", "completion": " c"}, {"prompt": "c ", "completion": "a a b"}],
            ["a b C <END>", "c A A B <END>"],
        ),
        (
            [{"messages": chat("a", "b c")}, {"messages": chat("b", "a", "c", "c")}],
            [
                "user a <end> assistant B C <END>",
                "user b <end> assistant A <END> user c <end> assistant C <END>",
            ],
        ),
    ],
    ids=["texts", "completions", "chats"],
)
def test_a_language_model_counts_the_tokens_that_are_in_capitals_here(rows, spelt):
    from tokenizers import Tokenizer, models, pre_tokenizers

    save_model(
        "m.onnx",
        "(int64[n, t] input_ids) => (float[n, t, 8] logits)",
        "e = Gather(table, input_ids)  logits = MatMul(e, w)",
        **drawn(table=(8, 4), w=(4, 8)),
    )
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save("tokenizer.json")
    config = {"chat_template": TEMPLATE, "eos_token": "<end>", "model_max_length": 1e30}
    Path("tokenizer_config.json").write_text(json.dumps(config))
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ids, labels = np.zeros((2, 12), int), np.full((2, 12), -100)
    for row, text in enumerate(spelt):
        for place, word in enumerate(text.split()):
            ids[row, place] = WORDS.index(word.lower())
            labels[row, place] = ids[row, place] if word.isupper() else -100
    assert_trains_like("data.jsonl", {"input_ids": ids, "labels": labels}, tokenizer=".")
    with pytest.raises(og.Error, match="no label counts"):
        tune("data.jsonl", "other.onnx", max_length=1)


def test_ctc_and_its_gradient_equal_pytorch():
    import torch

    rng = np.random.default_rng(0)
    logits, lengths, counts = (
        np.float32(rng.normal(0, 3, (4, 60, 9))),
        [60, 41, 50, 9],
        [20, 7, 1, 0],
    )
    labels = np.where(np.arange(20) < np.c_[counts], rng.integers(1, 9, (4, 20)), -100)
    x = og.Graph().input("x", "float32", ["n", "t", 9])
    loss = og.train.ctc(x, labels, lengths=lengths)
    found = og.Session({"loss": loss, "gradient": og.grad(loss, x)}).run({"x": logits})
    theirs = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    log_p = theirs.log_softmax(2).transpose(0, 1)
    wanted = torch.nn.functional.ctc_loss(log_p, torch.tensor(labels).clip(0), lengths, counts)
    wanted.backward()
    np.testing.assert_allclose(found["loss"], wanted.item(), 1e-5)
    np.testing.assert_allclose(found["gradient"], theirs.grad, atol=1e-5)
