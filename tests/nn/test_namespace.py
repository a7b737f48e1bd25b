import re
from pathlib import Path

from mooncake_jax import nn

PAGE = Path(__file__).parents[2] / "docs" / "nn.md"


def test_every_public_name_is_a_documented_operation():
    named = set(re.findall(r"`(\w+)[`(]", PAGE.read_text()))
    assert set(nn.__all__) - named == set()
    for name in nn.__all__:
        assert getattr(nn, name).__module__.startswith("mooncake_jax.nn."), name
        assert getattr(nn, name).__doc__, name
