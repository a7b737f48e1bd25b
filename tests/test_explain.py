"""mj.explain says which rule ran, why not another, and where the memory goes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same

X, W = np.float32([[0.5, -0.8, 1.3]] * 4), np.float32(np.eye(3))


def layer(w, x):
    h = jnp.exp(x @ w)
    return h.sum()


def rows_by_name(report):
    return {row.operation: row for row in report.rows}


def test_each_op_has_its_line_its_rule_and_its_bytes():
    report = mj.explain(layer, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (W, X)))
    assert [row.operation for row in report.rows] == ["dot_general", "exp", "reduce_sum"]
    exp = report.rows[1]
    assert (exp.rule, exp.result, exp.saved_bytes, report.saved_bytes) == ("exp", "f32[4,3]", 48, 48)
    assert exp.source.endswith(f"test_explain.py:{layer.__code__.co_firstlineno + 1} (layer)")
    line = next(line for line in str(report).splitlines() if line.startswith("exp"))
    assert line.split() == ["exp", "f32[4,3]", f"test_explain.py:{layer.__code__.co_firstlineno + 1}", "exp", "48", "B"]
    assert report.borrowed == []


def test_the_jaxprs_compute_the_value_and_the_gradient():
    report = mj.explain(lambda x, name: jnp.exp(x).sum(), X, "static")
    value, *saved = jax.extend.core.jaxpr_as_fun(report.forward)(X)
    assert_same([value, *jax.extend.core.jaxpr_as_fun(report.reverse)(*saved, 2.0)], [np.exp(X).sum(), 2 * np.exp(X)])


def test_arguments_that_are_not_differentiated_are_inputs_of_the_jaxprs():
    report = mj.explain(layer, W, X)
    assert [aval.shape for aval in report.forward.in_avals] == [X.shape, W.shape]
    assert "dot_general" in str(report.reverse)


def test_a_declining_rule_says_why():
    @mj.primitive
    def square(x):
        return x * x

    @mj.staged_rrule(square)
    def for_large_arrays(sig):
        return sig.note(f"too small for {sig.platform}")

    report = mj.explain(square, X)
    assert [(row.operation, row.rule, row.depth) for row in report.rows] == [
        ("square", "body", 0),
        (report.rows[1].operation, report.rows[1].rule, 1),
    ]
    assert f"- too small for {jax.default_backend()}" in str(report)


def test_loops_show_their_strategy_and_their_bodies():
    def f(x):
        x = lax.scan(lambda h, _: (jnp.sin(h), None), x, length=100)[0]
        return lax.while_loop(lambda h: h.sum() < 10, jnp.exp, x).sum()

    rows = rows_by_name(mj.explain(f, X))
    assert rows["scan"].notes and rows["while"].notes
    assert rows["scan"].saved_bytes >= 99 * X.nbytes
    assert (rows["sin"].depth, rows["exp"].depth) == (1, 1)


def test_borrowed_rules_are_found_at_any_depth():
    rules = mj.RuleSet()
    mj.from_jax("tanh", rules=rules)
    f = lambda x: lax.map(jnp.tanh, x).sum()
    report = mj.explain(f, X, config=mj.Config(rules=rules))
    assert report.borrowed == ["tanh"] and "Borrowed from JAX: tanh" in str(report)
    assert mj.explain(f, X).borrowed == []


def test_a_shared_call_is_listed_once():
    f = jnp.sin
    for _ in range(15):
        f = jax.jit(lambda x, f=f: f(f(x)))
    assert len(mj.explain(f, X).rows) < 500


def test_nothing_is_run():
    seen = []
    mj.explain(lambda x: (jax.debug.callback(seen.append, x) or x.sum(), "aux"), X, has_aux=True)
    jax.effects_barrier()
    assert seen == []


def test_a_mistaken_call():
    with pytest.raises(TypeError, match="names argument 2"):
        mj.explain(layer, W, X, argnums=2)


def test_a_size_just_under_a_unit_is_printed_in_that_unit():
    assert "beyond the arguments: 1 MB" in str(mj.explain(lambda x: jnp.exp(x).sum(), jnp.ones(249_950)))
