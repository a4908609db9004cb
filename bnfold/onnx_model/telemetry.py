"""onnxruntime reports each session to its makers. For bnfold that is off, unless asked for."""

import os
from functools import cache
from importlib import import_module
from typing import Any

_SWITCH = "ORT_DISABLE_TELEMETRY"


@cache
def import_onnxruntime() -> Any:
    """A user who has set the variable has decided."""
    if _SWITCH in os.environ:
        return import_module("onnxruntime")
    # It is read during the import, and stays set for the builds that read it later.
    os.environ[_SWITCH] = "1"
    ort = import_module("onnxruntime")
    # The program may have imported onnxruntime before.
    ort.disable_telemetry_events()
    return ort
