"""The worked example of each public function gives what it shows."""

import doctest
import inspect

import pytest

import bnfold

PUBLIC = [
    getattr(module, name)
    for module in (bnfold, bnfold.testing, bnfold.nn)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
]


@pytest.mark.parametrize("function", PUBLIC, ids=lambda function: function.__name__)
def test_example(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = doctest.DocTestFinder().find(function, globs={})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)
