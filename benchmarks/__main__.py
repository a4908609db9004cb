"""`python -m benchmarks [NAME...]` prints the tables of the docs. Without names it runs all."""

import subprocess
import sys

NAMES = (
    "reach",
    "runtimes",
    "targets",
    "cost",
    "faults",
    "int8",
    "float16",
    "modules",
    "sweep",
    "layer",
    "freezing",
    "gpu",
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"no benchmark is called {unknown.pop()}; choose from {', '.join(NAMES)}")
for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}", flush=True)
    module = f"training.{name}" if name in ("layer", "freezing") else name
    subprocess.run([sys.executable, "-m", f"benchmarks.{module}"], check=True)
