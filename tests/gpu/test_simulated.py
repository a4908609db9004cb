import subprocess
import sys

import pytest
from torch.utils import backend_registration


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="needs torch 2.10",
)
def test_modules_on_a_simulated_device():
    """In a process of their own, since a device cannot be unregistered."""
    words = "-m pytest -q --tb=short -p no:cacheprovider tests/gpu/on_simulated.py"
    done = subprocess.run([sys.executable, *words.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
