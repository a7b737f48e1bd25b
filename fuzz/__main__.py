"""Judge random programs for as long as asked: ``python -m fuzz --minutes 20``."""

import argparse
import itertools
import sys
import time
import traceback

import jax

from .arrays import compare_with_xla
from .products import compare_with_float64
from .programs import random_program
from .referee import judge


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--minutes", type=float, default=1, help="start no program after this long")
    parser.add_argument("--first", type=int, default=1000, help="the seed to count up from; the tests use lower ones")
    parser.add_argument("--seeds", type=int, nargs="+", help="judge just these")
    parser.add_argument(
        "--arrays", action="store_true", help="check native kernels, on programs of arrays and products"
    )
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    seeds = options.seeds or itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(options.first))

    if options.arrays:
        for seed in seeds:
            print(seed, flush=True)  # first, as a fault may end the process
            compare_with_xla(seed)
            compare_with_float64(seed)
        return

    count, compared, failed = 0, 0, []
    for seed in seeds:
        program, count = random_program(seed), count + 1
        try:
            verdict = judge(program, seed)
            is_wrong, compared = verdict.is_wrong, compared + bool(verdict.errors)
        except Exception:
            is_wrong, verdict = True, traceback.format_exc(limit=-4)
        failed += [seed] * is_wrong
        print(f"{'FAIL' if is_wrong else 'ok  '} {seed} {program.description}: {verdict}", flush=True)
        jax.clear_caches()  # each compiled program holds memory maps, of which a process gets only so many
    print(f"{count} programs on jax {jax.__version__}, {compared} with an answer from JAX, {len(failed)} failed")
    if failed:
        sys.exit(f"Run them again with: python -m fuzz --seeds {' '.join(map(str, failed))}")


main()
