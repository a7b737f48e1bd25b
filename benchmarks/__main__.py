"""Run the named benchmarks, or all of them, each in a process of its own: some turn on float64.

``gpu`` has options of its own, and runs only when it is named first.
"""

import subprocess
import sys

BENCHMARKS = (
    "models",
    "simulations",
    "structured",
    "chart",
    "ops",
    "classic",
    "overheads",
    "staged_rule",
    "conv_sweep",
    "native_sweep",
)

if sys.argv[1:2] == ["gpu"]:
    from .gpu import main

    sys.exit(main(sys.argv[2:]))

names = sys.argv[1:] or BENCHMARKS
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"No such benchmark: {', '.join(sorted(unknown))}. Choose from: {', '.join(BENCHMARKS)}; or gpu alone.")
if failed := [name for name in names if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode]:
    sys.exit(f"These benchmarks failed: {', '.join(failed)}.")
