import gc

import pytest
from click.testing import CliRunner

from bnfold.cli import main


def pytest_collection_finish():
    """Spare every later garbage collection a walk through all that the tests have imported."""
    gc.freeze()


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command in an empty folder, and assert its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
