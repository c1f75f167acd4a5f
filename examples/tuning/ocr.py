"""Teach RapidOCR's recogniser to read worn serial numbers, with the CTC loss.

    python examples/tuning/ocr.py ch_PP-OCRv4_rec_infer.onnx

That file is in the folder `models` of the package rapidocr-onnxruntime.
"""

import csv
import itertools
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageDraw, ImageFilter, ImageFont

import onnxgrad as og

HEIGHT, WIDTH = 48, 128


def write_lines(folder, count, rng):
    """Blurred and struck through, as on an old label."""
    folder.mkdir(parents=True, exist_ok=True)
    font, rows = ImageFont.load_default(28), [("file_name", "text")]
    for number in range(count):
        text = "".join(rng.choice(list("0123456789ACEFHKNPRTX"), 6))
        picture = Image.new("L", (WIDTH, HEIGHT), 220)
        pen = ImageDraw.Draw(picture)
        pen.text((rng.integers(2, 10), rng.integers(3, 11)), text, 40, font)
        for _ in range(3):
            pen.line([0, rng.integers(10, 38), WIDTH, rng.integers(10, 38)], 40, 2)
        picture.filter(ImageFilter.GaussianBlur(1)).save(folder / f"{number}.png")
        rows.append((f"{number}.png", text))
    with open(folder / "metadata.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return rows[1:]


def accuracy(model, folder, rows):
    """In plain ONNX Runtime."""
    session = onnxruntime.InferenceSession(model)
    alphabet = ["", *session.get_modelmeta().custom_metadata_map["character"].splitlines(), " "]

    def read(name):
        pixels = np.float32(Image.open(folder / name).convert("RGB")) / 127.5 - 1
        best = session.run(None, {"x": pixels.transpose(2, 0, 1)[None]})[0][0].argmax(1)
        return "".join(alphabet[label] for label, _ in itertools.groupby(best))

    return np.mean([read(name) == text for name, text in rows])


def main(model):
    rng, test = np.random.default_rng(0), Path("lines/test")
    write_lines(Path("lines/train"), 400, rng)
    rows = write_lines(test, 200, rng)
    options = {"pixels": "-1..1", "size": (HEIGHT, WIDTH), "batch_size": 8, "validation": 0.1}
    og.train.finetune(model, "lines/train", "serials.onnx", epochs=2, **options)
    before, after = (accuracy(path, test, rows) for path in (model, "serials.onnx"))
    print(f"Unseen lines that are read without a mistake: {before:.1%} before, {after:.1%} after.")
    return before, after


if __name__ == "__main__":
    main(sys.argv[1])
