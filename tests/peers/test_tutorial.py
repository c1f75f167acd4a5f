"""The tutorial runs as it stands, and prints the numbers that it shows."""

import pytest

from support.pages import ROOT, run_snippets

pytestmark = pytest.mark.peers


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    from huggingface_hub import hf_hub_download

    for name in ("onnx/model.onnx", "tokenizer.json"):
        hf_hub_download("Xenova/all-MiniLM-L6-v2", name, local_dir=tmp_path / "minilm")
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/tutorial.md"
    run_snippets(page)
    printed = capsys.readouterr().out
    assert "The check passed" in printed
    assert printed[printed.index("similarity 0.") :] in page.read_text()
