"""What surrounds the arithmetic: the cost of a call, of fresh result buffers, of building, and of running eagerly."""

import time

import jax
import jax.numpy as jnp

import mooncake_jax as mj

from .harness import race, report


def row(what, times, unit):
    (ours, our_time), (peer, peer_time) = times.items()
    scale = {"µs": 1e6, "ms": 1e3, "s": 1}[unit]
    return {
        "work": what,
        "ours": f"{ours}: {our_time * scale:.3g} {unit}",
        "against": f"{peer}: {peer_time * scale:.3g} {unit}",
        "ratio": our_time / peer_time,
    }


def prepared_call():
    f, x = lambda x: jnp.sin(x).sum(), jnp.ones(10)
    cache, bare = mj.prepare_gradient_cache(f, x), jax.jit(jax.value_and_grad(f))
    return row(
        "a call on 10 elements", race({"cache": lambda: cache(x), "`jax.jit`": lambda: bare(x)}, rounds=20), "µs"
    )


def reused_buffers():
    f = lambda params: sum(jnp.sum(w * w) for w in params)
    params = [jnp.ones((3000, 2800)) + i for i in range(3)]
    reusing, fresh = (mj.prepare_gradient_cache(f, params, config=mj.Config(reuse_buffers=b)) for b in (True, False))
    times = race({"`reuse_buffers`": lambda: reusing(params), "without": lambda: fresh(params)})
    return row("100 MB of gradients", times, "ms")


def eager_call():
    params, x = [jnp.eye(16) / 2] * 3, jnp.ones((8, 16))

    def call(engine):
        def loss(params):
            h = x
            for w in params:
                h = jax.nn.relu(h @ w + 0.1)
            return -jax.nn.log_softmax(h)[:, 0].mean() + jnp.sum(jnp.tanh(params[0]) ** 2)

        return engine.grad(loss)(params)

    times = race({"`mj.grad`": lambda: call(mj), "`jax.grad`": lambda: call(jax)})
    return row("a small network, un-jitted, on a fresh closure", times, "ms")


def eager_loop():
    def call(engine):
        step = lambda h, x: (jnp.tanh(h + x), None)
        return engine.grad(lambda xs: jax.lax.scan(step, 0.0, xs)[0])(jnp.ones(16))

    times = race({"`mj.grad`": lambda: call(mj), "`jax.grad`": lambda: call(jax)})
    return row("a `scan`, un-jitted, on a fresh closure", times, "ms")


def building(count):
    def chain(x):
        for _ in range(count // 2):
            x = jnp.sin(x) * 1.01
        return x

    def seconds(engine):
        start = time.perf_counter()
        jax.make_jaxpr(engine.grad(lambda x: chain(x)))(1.0)
        return time.perf_counter() - start

    return row(f"tracing the gradient of {count:,} ops", {"`mj.grad`": seconds(mj), "`jax.grad`": seconds(jax)}, "s")


def main():
    rows = [prepared_call(), reused_buffers(), eager_call(), eager_loop(), building(2_000), building(20_000)]
    report("overheads", "Overheads", rows)


if __name__ == "__main__":
    main()
