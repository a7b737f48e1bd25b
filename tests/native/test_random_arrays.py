import pytest

from fuzz.arrays import compare_with_xla
from fuzz.products import compare_with_float64


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 24)) for seed in range(200)])
def test_a_random_program_between_guard_pages(seed):
    compare_with_xla(seed)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 6)) for seed in range(60)])
def test_a_random_product_between_guard_pages(seed):
    compare_with_float64(seed)
