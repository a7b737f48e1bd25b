"""What the tests of loops, branches and indexing check against."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import mooncake_jax as mj
from tests.helpers import assert_same
from tests.records import normal


def agrees_with_jax(f, *args, config=None, batched=False):
    """Both of our modes against JAX's forward mode, which takes any loop. Integer arguments stay traced."""
    floats = tuple(i for i, x in enumerate(args) if np.asarray(x).dtype.kind == "f")

    def slopes(*args):
        def of_floats(*xs):
            return f(*(dict(zip(floats, xs)).get(i, x) for i, x in enumerate(args)))

        xs = tuple(args[i] for i in floats)
        direction = tuple(jnp.asarray(normal(*x.shape, seed=7 + i)) for i, x in enumerate(xs))
        value, gradient = mj.value_and_grad(f, floats, config=config)(*args)
        pulled = value, sum(jnp.vdot(g, v) for g, v in zip(gradient, direction))
        return pulled, mj.jvp(of_floats, xs, direction, config=config), jax.jvp(of_floats, xs, direction)

    pulled, pushed, expected = jax.jit(jax.vmap(slopes) if batched else slopes)(*args)
    assert_same([pulled, pushed], [expected, expected], rtol=1e-9, atol=1e-11)


def strategies(f, *args, **options):
    return str(mj.explain(f, *args, **options))


def whole_array_passes(compiled, size):
    """The instructions that copy or fill ``size`` elements or more at each step of a compiled function's loops.

    A step is known by its sine or cosine. The loops that take checkpoints have none, and do copy arrays.
    """
    text = re.sub(r", metadata=\{[^}]*\}", "", compiled.as_text())
    computations = dict(re.findall(r"^(?:ENTRY )?%([\w.\-]+) \(.*?\{\n(.*?)\n\}", text, re.MULTILINE | re.DOTALL))

    def called(body):
        return [name for name in re.findall(r"%([\w.\-]+)", body) if name in computations]

    def takes_a_sine(name):
        body = re.sub(r"body=%[\w.\-]+", "", computations[name])
        return "sine(" in body or any(map(takes_a_sine, called(body)))

    inside, stack = set(), [name for name in re.findall(r"body=%([\w.\-]+)", text) if takes_a_sine(name)]
    while stack:
        if (name := stack.pop()) not in inside:
            inside.add(name)
            stack += called(re.sub(r"calls=%[\w.\-]+", "", computations[name]))

    def is_a_pass(line):
        found = re.match(r"\s*(?:ROOT )?%\S+ = \w+\[([\d,]+)\]\S* ([\w\-]+)\(", line)
        if not found or np.prod([int(n) for n in found[1].split(",")]) < size:
            return False
        if found[2] == "fusion":
            return not re.search(r" (dynamic-update-slice|scatter)\(", computations[called(line)[0]])
        free = "parameter constant get-tuple-element bitcast call conditional while dynamic-update-slice scatter"
        return found[2] not in free.split()

    return [line.strip()[:120] for name in inside for line in computations[name].splitlines() if is_a_pass(line)]
