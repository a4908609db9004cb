import warnings

import pytest
from torch import nn

import bnfold
from tests.modules import bn, conv, image, trained


def test_a_reports_warnings_are_issued_at_the_callers_line(tmp_path):
    model, path = nn.Sequential(conv(), bn()), tmp_path / "m.onnx"
    with pytest.warns(bnfold.BnfoldWarning, match="never trained") as caught:
        bnfold.fold(model, image()).save(path)
        bnfold.export(model, image(), path)
    assert [each.filename for each in caught if each.category is bnfold.BnfoldWarning] == [
        __file__
    ] * 3


def test_an_ordinary_job_and_the_command_issue_none(cli):
    with warnings.catch_warnings():
        warnings.simplefilter("error", bnfold.BnfoldWarning)
        bnfold.fold(trained(nn.Sequential(conv(), bn())), image())
        printed = cli("fold", "tests.modules:network", "--shape", "1x3x8x8", "-o", "m.onnx").stdout
    assert "never trained" in printed
