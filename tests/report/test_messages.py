import ast
import inspect
import re
from string import Formatter
from typing import get_args

import onnx
import pytest

import bnfold
from bnfold.cli import main
from bnfold.engine.ir.reasons import CauseKind
from bnfold.report.messages import Refuse, Warn, Wording
from bnfold.report.reasons import WORDS
from bnfold.report.spelling import spell_options, spelled_as_flags
from tests.nets import block
from tests.test_structure import TREES

WORDINGS = {str(kind): kind for family in Wording.__subclasses__() for kind in family}


def test_every_cause_has_words():
    assert WORDS.keys() == set(get_args(CauseKind))


def test_every_wording_is_used_with_the_facts_that_it_needs():
    used = set()
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.Call) and (kind := WORDINGS.get(ast.unparse(node.func))):
            fields = {field for _, field, _, _ in Formatter().parse(kind.value) if field}
            assert {keyword.arg for keyword in node.keywords} == fields, kind
            used.add(kind)
    assert used == set(WORDINGS.values())


def test_every_option_that_a_wording_names_exists():
    texts = " ".join([*WORDS.values(), *(kind.value for kind in WORDINGS.values())])
    options = (option for command in main.commands.values() for option in command.params)
    with spelled_as_flags():
        named = set(re.findall(r"--[a-z-]+", spell_options(texts)))
    assert {"--keep", "--no-verify"} < named <= {flag for option in options for flag in option.opts}
    functions = bnfold.fold, bnfold.export, bnfold.verify
    keywords = {name for function in functions for name in inspect.signature(function).parameters}
    # Only the command loads weights.
    assert set(re.findall(r"<(\w+)", texts)) - keywords == {
        *("weights", "weights_key", "model_args", "trust")
    }


def test_python_is_told_a_keyword_and_the_command_a_flag(cli):
    onnx.save(block(), "m.onnx")
    assert "nothing in --keep matches" in cli("fold", "m.onnx", "--keep", "nothing").stdout
    assert "nothing in keep= matches" in bnfold.fold("m.onnx", keep="nothing").report.warnings[0]


@pytest.mark.parametrize(
    ("message", "keyword", "flag"),
    [
        (Refuse.UNDECIDED(reason=""), "pass verify=False", "pass --no-verify"),
        (Warn.NO_HARD_SWISH(opset=9, nodes=""), "with opset=14 it", "with --opset 14 it"),
        (Warn.UNMATCHED_KEEP(pattern="<a={b}>"), "<a={b}> in keep=", "<a={b}> in --keep"),
    ],
)
def test_spellings(message, keyword, flag):
    assert keyword in str(message)
    with spelled_as_flags():
        assert flag in str(message)
