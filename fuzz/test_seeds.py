"""A fixed sample of the random programs."""

import pytest

from .programs import random_program
from .referee import judge


@pytest.mark.parametrize("seed", range(24))
def test_no_worse_than_jax(seed):
    program = random_program(seed)
    verdict = judge(program, seed)
    assert not verdict.is_wrong, f"{program.description}: {verdict}"
