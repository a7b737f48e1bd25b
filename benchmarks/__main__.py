"""Run the named benchmarks, or all of them, each in a process of its own: some turn on float64."""

import subprocess
import sys

BENCHMARKS = ("models", "ops", "classic", "overheads", "staged_rule", "conv_sweep")

names = sys.argv[1:] or BENCHMARKS
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"No such benchmark: {', '.join(sorted(unknown))}. Choose from: {', '.join(BENCHMARKS)}.")
if failed := [name for name in names if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode]:
    sys.exit(f"These benchmarks failed: {', '.join(failed)}.")
