"""`python -m benchmarks [NAME...]` prints the tables of the docs. Without names it runs all."""

import sys
from importlib import import_module

NAMES = ("reach", "cost", "faults", "modules", "sweep", "layer")

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"no benchmark is called {unknown.pop()}; choose from {', '.join(NAMES)}")
for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}", flush=True)
    import_module(f"benchmarks.{name}").main()
