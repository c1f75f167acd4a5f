import doctest

import numpy as np
import pytest

import onnxgrad as og
from support.interface import promises, public_objects
from support.running import DATA

DOCUMENTED = {"onnxgrad": og} | {
    name: value for name, value in public_objects().items() if ">>>" in (value.__doc__ or "")
}


def test_everything_that_was_released_is_still_there():
    released = (DATA / "released_interface.txt").read_text().splitlines()
    assert len(released) > 500
    assert set(released) - set(promises()) == set()


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_example_in_a_docstring_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = DOCUMENTED[name].__doc__, {"og": og, "np": np}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
