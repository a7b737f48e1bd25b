"""The records reach the rules that they stand for. A sample below a fast rule's threshold would test the plain one."""

import functools

import jax
import pytest

import mooncake_jax as mj
from mooncake_jax.ad import build, registry
from mooncake_jax.ad.derivatives import decisions
from mooncake_jax.target import Target, compiling_for
from tests.test_records import RECORDS, both_modes, of_floats

FAST_RULES = {}  # by name, the ops that each is for
for op, rules in registry.BUILT_IN._rules.items():
    for rule in filter(lambda rule: rule.fast, rules):
        FAST_RULES.setdefault(rule.name, set()).add(op)


def chosen_rules(record):
    names, cached = set(), build._cached

    def note(choice):
        names.add(choice.rule)
        for step in decisions(choice.inner):
            note(step.choice)

    def recorded(mode, site):
        built = cached(mode, site)
        note(built.choice)
        return built

    with pytest.MonkeyPatch.context() as patch, jax.enable_x64():
        patch.setattr(build, "_cached", recorded)
        for args in record.samples:
            function, xs = of_floats(record, args)
            with compiling_for(Target("cpu")):
                jax.eval_shape(functools.partial(both_modes, mj, function), xs)
    return names


@pytest.mark.parametrize("rule", sorted(FAST_RULES))
@pytest.mark.usefixtures("without_native")
def test_a_record_fires_the_fast_rule(rule):
    records = [record for record in RECORDS if set(record.covers.split()) & FAST_RULES[rule]]
    assert any(rule in chosen_rules(record) for record in records)
