"""What staging gains for the smoother of docs/writing-rules.md, whose matrix depends on the signature alone."""

import jax
import jax.numpy as jnp
import numpy as np

import mooncake_jax as mj

from .harness import race, report


def roughness(n, strength, xp):
    differences = xp.diff(xp.eye(n), axis=0)
    return xp.eye(n) + strength * differences.T @ differences


@mj.primitive
def smooth(y, *, strength):
    return jnp.linalg.solve(roughness(len(y), strength, jnp), y)


PLAIN, STAGED = mj.RuleSet(), mj.RuleSet()


@mj.rrule(smooth, rules=PLAIN)
def smooth_rrule(y, *, strength):
    return smooth(y, strength=strength), lambda dz: (smooth(dz, strength=strength),)


@mj.staged_rrule(smooth, rules=STAGED)
def build_smooth_rrule(sig):
    (y,) = sig.args
    inverse = jnp.asarray(np.linalg.inv(roughness(y.shape[0], sig.params["strength"], np)), y.dtype)
    return lambda y, *, strength: (inverse @ y, lambda dz: (inverse @ dz,))


def row(n):
    y = jnp.asarray(np.random.default_rng(0).standard_normal(n), jnp.float32)
    loss = lambda f: lambda y: jnp.sum(jnp.sin(f(y, strength=10.0)))
    gradients = {
        "`jax.grad` of the body": jax.jit(jax.value_and_grad(loss(smooth.__wrapped__))),
        "plain rule": mj.prepare_gradient_cache(loss(smooth), y, config=mj.Config(rules=PLAIN)),
        "staged rule": mj.prepare_gradient_cache(loss(smooth), y, config=mj.Config(rules=STAGED)),
    }
    expected, *ours = (gradient(y)[1] for gradient in gradients.values())
    np.testing.assert_allclose(ours, [expected] * len(ours), atol=1e-4)
    times = race({name: lambda gradient=gradient: gradient(y) for name, gradient in gradients.items()}, seconds=1)
    best_other = min(seconds for name, seconds in times.items() if name != "staged rule")
    return {"n": n, **{f"{name} (ms)": t * 1e3 for name, t in times.items()}, "gain": best_other / times["staged rule"]}


if __name__ == "__main__":
    report("staged_rule", "A staged rule: value and gradient, float32", [row(n) for n in (64, 256, 1024)])
