import pytest

from fuzz.arrays import compare_with_xla


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 24)) for seed in range(200)])
def test_a_random_program_between_guard_pages(seed):
    compare_with_xla(seed)
