"""A tester for rules, whether written, derived or built in."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from .api import arguments
from .api.transforms import jvp, vjp
from .config import Config, resolve
from .finite_differences import Ladder, largest

__all__ = ["check_rule"]

Leaves = Sequence[Any]


def check_rule(
    f: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any] | None = None,
    argnums: int | Sequence[int] | None = None,
    order: int = 2,
    vmap: bool = True,
    quick: bool = False,
    rtol: float = 1e-6,
    seed: int = 0,
    config: Config | None = None,
) -> None:
    """Raise ``AssertionError``, saying which check failed and for which argument, unless all of these pass.

    The value; forward mode against finite differences; reverse mode by the adjoint identity; second order; ``vmap``;
    each subset of the arguments being active; and the same results without ``jit`` and from a pullback used again.

    Args:
        f: any function of ``args``, which are pytrees. Their real and complex leaves are converted to 64 bits, and
            should lie away from kinks and ties. JAX's 64-bit mode is on, in every thread, during the call.
        reference: the same function written another way, perhaps in NumPy, whose value ``f`` must match.
        argnums: the arguments to differentiate. By default, all that hold floating-point leaves.
        order: 1 leaves out second order, as a rule made of callbacks needs.
        vmap: ``False`` leaves out ``vmap``.
        quick: leave out the checks that cost the most to compile: subsets, running without ``jit``, reverse over
            forward, ``vmap`` of forward mode, and reverse mode of ``vmap(f)``.
        rtol: the relative tolerance of every comparison.
        seed: for the random directions.
        config: how derivatives are built; use ``Config(rules=...)`` to test a ``RuleSet``.
    """
    arguments.require_callable(f)
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, but got {order!r}.")
    if not 0 < rtol < 1:
        raise ValueError(f"rtol must lie between 0 and 1, but got {rtol!r}.")
    chosen = range(len(args)) if argnums is None else arguments.positions(arguments.as_argnums(argnums), len(args))
    with _in_64_bits():
        subject = _Subject(f, args, chosen, resolve(config))
        tester = _Tester(subject, rtol, np.random.default_rng(seed))
        tester.value(reference)
        tester.first_order()
        tester.composed(order == 2, vmap, quick)
        if not quick:
            tester.subsets()
            tester.eager()


@contextlib.contextmanager
def _in_64_bits() -> Iterator[None]:
    """For every thread, since a callback may run on another."""
    with jax.enable_x64():
        before = jax.enable_x64.get_global()
        jax.config.update("jax_enable_x64", True)
        try:
            yield
        finally:
            jax.config.update("jax_enable_x64", before)


def _is_inexact(leaf: Any) -> bool:
    is_array = isinstance(leaf, (jax.Array, np.ndarray, np.generic))
    return jnp.issubdtype(leaf.dtype, jnp.inexact) if is_array else isinstance(leaf, (float, complex))


class _Subject:
    """``f`` as a function from a list of floating-point arrays to another, and its derivatives."""

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], chosen: Sequence[int], config: Config) -> None:
        self.f, self.config, self.name = f, config, arguments.name_of(f)
        pairs, self.tree = jax.tree.flatten_with_path(tuple(args))
        widen = lambda x: np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)
        self.leaves = [widen(leaf) if _is_inexact(leaf) else leaf for _, leaf in pairs]
        self.slots = [i for i, (path, leaf) in enumerate(pairs) if path[0].idx in chosen and _is_inexact(leaf)]
        self.xs = [self.leaves[slot] for slot in self.slots]
        self.owners = [pairs[slot][0][0].idx for slot in self.slots]
        self.inputs = [f"argument {pairs[slot][0][0].idx}{keystr(pairs[slot][0][1:])}" for slot in self.slots]
        self.outputs: list[str] = []

    def __call__(self, xs: Leaves, f: Callable[..., Any] | None = None) -> list[Any]:
        given = dict(zip(self.slots, xs))
        result = (f or self.f)(*self.tree.unflatten([given.get(i, leaf) for i, leaf in enumerate(self.leaves)]))
        found = [(path, leaf) for path, leaf in jax.tree.leaves_with_path(result) if _is_inexact(leaf)]
        self.outputs = self.outputs or [f"the result{keystr(path)}" for path, _ in found]
        return [leaf for _, leaf in found]

    def push(self, function: Callable[[Leaves], Leaves], xs: Leaves, vs: Leaves) -> tuple[Any, ...]:
        return jvp(function, (list(xs),), (list(vs),), config=self.config)

    def pull(self, function: Callable[[Leaves], Leaves], xs: Leaves, ws: Leaves) -> tuple[Any, Any]:
        value, pullback = vjp(function, list(xs), config=self.config)
        return value, pullback(list(ws))[0]


class _Tester:
    """Points and directions are arguments of a few compiled functions, so that trying more of them costs little."""

    def __init__(self, subject: _Subject, rtol: float, rng: np.random.Generator) -> None:
        self.f, self.xs, self.rtol, self.rng = subject, subject.xs, rtol, rng
        with self.checking("the value, under jit"):
            self.ys = jax.eval_shape(subject, self.xs)
        if not any(x.size for x in self.xs) or not any(y.size for y in self.ys):
            raise self.failure("nothing to check", "it needs a floating-point argument and result that are not empty")
        self.vs, self.ws = self.direction(), self.noise(self.ys)
        self._compiled = jax.jit(self._first_order)

    def failure(self, check: str, problem: str) -> AssertionError:
        return AssertionError(f"check_rule({self.f.name}) failed, {check}: {problem}.")

    @contextlib.contextmanager
    def checking(self, check: str, way_out: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, AssertionError) and str(error).startswith("check_rule("):
                raise
            raise self.failure(check, f"{way_out}it raised {type(error).__name__}: {str(error).rstrip('.')}") from error

    def noise(self, like: Leaves) -> list[np.ndarray]:
        """Random values, none near zero, so that every element counts."""

        def one(x: Any) -> np.ndarray:
            turn = self.rng.uniform(0, 1, x.shape)
            phase = np.exp(2j * np.pi * turn) if x.dtype.kind == "c" else np.where(turn < 0.5, -1, 1)
            return np.asarray(phase * self.rng.uniform(0.5, 1.5, x.shape), x.dtype)

        return [one(x) for x in like]

    def direction(self) -> list[np.ndarray]:
        return [v * (largest(x) or 1) for x, v in zip(self.xs, self.noise(self.xs))]

    def moved(self, vs: Leaves, step: float) -> list[np.ndarray]:
        return [np.asarray(x + step * v) for x, v in zip(self.xs, vs)]

    def _first_order(self, xs: Leaves, vs: Leaves, ws: Leaves) -> dict[str, Any]:
        with self.checking("reverse mode"):
            reverse, pulled = self.f.pull(self.f, xs, ws)
        with self.checking("forward mode"):
            forward, pushed = self.f.push(self.f, xs, vs)
        return {"plain": self.f(xs), "reverse": reverse, "forward": forward, "pulled": pulled, "pushed": pushed}

    def at(self, xs: Leaves, vs: Leaves, ws: Leaves) -> dict[str, list[np.ndarray]]:
        with self.checking("running under jit"):
            found = self._compiled(*([np.asarray(x) for x in group] for group in (xs, vs, ws)))
            return {name: [np.asarray(x) for x in arrays] for name, arrays in found.items()}

    @functools.cached_property
    def base(self) -> dict[str, list[np.ndarray]]:
        return self.at(self.xs, self.vs, self.ws)

    @functools.cached_property
    def ladders(self) -> list[tuple[str, list[np.ndarray], Ladder]]:
        """For each input, a direction along it alone, and the slopes there of the results and then the gradients."""

        def along(vs: Leaves, step: float) -> list[np.ndarray]:
            found = self.at(self.moved(vs, step), vs, self.ws)
            return [*found["plain"], *found["pulled"]]

        directions = [(name, _only(self.vs, [i])) for i, name in enumerate(self.f.inputs) if self.xs[i].size]
        return [(name, vs, Ladder(functools.partial(along, vs))) for name, vs in directions]

    def require_finite(self, check: str, arrays: Leaves, names: Sequence[str]) -> None:
        for array, name in zip(arrays, names):
            if not np.isfinite(array).all():
                raise self.failure(check, f"{name} holds NaN or infinity, so nothing can be confirmed at this point")

    def agree(self, check: str, got: Leaves, want: Leaves, names: Sequence[str]) -> None:
        if len(got) != len(want):
            raise self.failure(check, f"there are {len(got)} floating-point results, but {len(want)} were expected")
        rounding = 1e-6 * max(map(largest, want), default=0)
        for a, b, name in zip(map(np.asarray, got), map(np.asarray, want), names):
            if a.shape != b.shape:
                raise self.failure(check, f"{name} has shape {a.shape}, but {b.shape} was expected")
            wrong = ~(np.abs(a - b) <= self.rtol * (np.abs(b) + 0.1 * largest(b) + rounding) + self._zero)
            if wrong.any():
                index = tuple(map(int, np.argwhere(wrong)[0]))
                raise self.failure(check, f"{name}{_at(index)} is {a[index]:.10g}, but {b[index]:.10g} was expected")

    @functools.cached_property
    def _zero(self) -> float:
        """What is left by rounding where terms cancel exactly."""
        size = max(map(largest, self.base["plain"]))
        return 1e-14 * (size if size > 1e-14 else 1)

    def against_differences(self, check: str, ladder: Ladder, first: int, claimed: Leaves, names: Leaves) -> None:
        self.require_finite(check, claimed, [f"the slope of {name}" for name in names])
        for output, (slope, name) in enumerate(zip(claimed, names), first):
            if (found := ladder.compare(output, np.asarray(slope), self.rtol)) is None:
                continue
            problem = (
                f"along a random direction, the slope of {name}{_at(found.index)} is {found.claimed:.10g}, "
                f"but finite differences give {found.measured:.10g}"
            )
            if not found.settled:
                problem += ". They do not settle, so the point may be at a jump, or f may compute in less than 64 bits"
            raise self.failure(check, problem)

    # ---- the checks

    def value(self, reference: Callable[..., Any] | None) -> None:
        plain, names = self.base["plain"], self.f.outputs
        self.require_finite("the value", plain, names)
        if reference is not None:
            with self.checking("the value against the reference"):
                self.agree("the value against the reference", plain, self.f(self.xs, reference), names)
        for mode in ("reverse", "forward"):
            self.agree(f"the value that {mode} mode gives", self.base[mode], plain, names)

    def first_order(self) -> None:
        self.require_finite("reverse mode", self.base["pulled"], [f"the cotangent of {x}" for x in self.f.inputs])
        margins = []
        for name, vs, ladder in self.ladders:
            pushed, gap = self.at(self.xs, vs, self.ws)["pushed"], self._adjoint_gap(vs)
            modes = "forward mode" if gap else "forward and reverse mode"
            self.against_differences(
                f"{modes} against finite differences, for {name}", ladder, 0, pushed, self.f.outputs
            )
            if gap:
                raise self.failure(
                    f"reverse mode by the adjoint identity, for {name}",
                    f"{gap}. Forward mode agrees with finite differences, so the pullback is wrong",
                )
            margins += [largest(slope) / (ladder.resolution(i) or 1e-300) for i, slope in enumerate(pushed)]
        # Below the lower bound every slope is zero, to rounding, and that has been confirmed.
        if 1e-2 < max(margins) < 1e4:
            raise self.failure("finite differences", "the results are too large beside their slopes to resolve those")

    def _adjoint_gap(self, along: Leaves) -> str | None:
        """How ``<w, J v>`` differs from ``<w J, v>``, if it does, for some ``v`` that is zero where ``along`` is."""
        for _ in range(3):
            vs, ws = [a * r for a, r in zip(along, self.noise(along))], self.noise(self.ys)
            found = self.at(self.xs, vs, ws)
            forward, reverse = _products(ws, found["pushed"]), _products(found["pulled"], vs)
            rounding = 1e-13 * np.linalg.norm(_products(ws, found["plain"])) + self._zero
            tolerance = self.rtol * max(np.linalg.norm(forward), np.linalg.norm(reverse)) + rounding
            if not abs(forward.sum() - reverse.sum()) <= tolerance:
                return f"<w, J v> is {forward.sum():.10g} by forward mode, but {reverse.sum():.10g} by reverse mode"
        return None

    def composed(self, second_order: bool, vmap: bool, quick: bool) -> None:
        """Second order and ``vmap``, in one compilation."""
        f = self.f
        second = "second order", "pass order=1 if the rules cannot be differentiated; "
        mapping = "vmap", "pass vmap=False if f cannot be mapped; "

        def compose(xs: Leaves, vs: Leaves, ws: Leaves, batch: Sequence[Leaves]) -> dict[str, Any]:
            gradient, found = lambda xs, ws=ws: f.pull(f, xs, ws)[1], {}
            if second_order:
                with self.checking(*second):
                    found["forward over reverse"] = f.push(gradient, xs, vs)[1]
                    found["reverse over reverse"] = f.pull(gradient, xs, vs)[1]
                    if not quick:
                        found["reverse over forward"] = f.pull(lambda xs: f.push(f, xs, vs)[1], xs, ws)[1]
            if vmap:
                with self.checking(*mapping):
                    found["vmap of reverse mode"] = jax.vmap(gradient)(batch[0], batch[2])
                    if not quick:
                        found["vmap of forward mode"] = jax.vmap(lambda *pair: f.push(f, *pair)[1])(*batch[:2])
                        found["reverse mode of vmap"] = f.pull(jax.vmap(f), batch[0], batch[2])[1]
            return found

        points = [(self.xs, self.vs, self.ws), self._another_point()]
        batch, compiled = jax.tree.map(lambda *rows: np.stack(rows), *points), jax.jit(compose)
        gradients = [f"the cotangent of {name}" for name in f.inputs]
        for name, vs, ladder in self.ladders if second_order else self.ladders[:1]:
            with self.checking("second order and vmap"):
                found = jax.device_get(compiled(self.xs, vs, self.ws, batch))
            for check in (check for check in found if "over" in check):
                self.against_differences(
                    f"second order, {check}, for {name}", ladder, len(self.ys), found[check], gradients
                )
        for row, point in enumerate(points):
            expected = self.at(*point)
            for check in (check for check in found if "vmap" in check):
                key, names = ("pulled", gradients) if "reverse" in check else ("pushed", self._tangent_names)
                self.agree(check, [array[row] for array in found[check]], expected[key], names)

    def _another_point(self) -> tuple[Leaves, Leaves, Leaves]:
        """As far off as the function's domain allows, so that mixing up the examples of a batch shows."""
        vs, ws = self.direction(), self.noise(self.ys)
        for step in (1e-2, 1e-4, 1e-6):
            if all(np.isfinite(x).all() for x in jax.tree.leaves(self.at(self.moved(vs, step), vs, ws))):
                return self.moved(vs, step), vs, ws
        return self.xs, vs, ws

    @property
    def _tangent_names(self) -> list[str]:
        return [f"the tangent of {name}" for name in self.f.outputs]

    def subsets(self) -> None:
        """A staged rule is built anew for each set of active arguments."""
        owners = sorted(set(self.f.owners))
        sizes = range(1, len(owners)) if len(owners) <= 4 else (1, len(owners) - 1)
        subsets = [subset for size in sizes for subset in itertools.combinations(owners, size)]
        chosen = [[i for i, owner in enumerate(self.f.owners) if owner in subset] for subset in subsets]
        checks = [f"with only argument {' and '.join(map(str, subset))} active" for subset in subsets]

        def restricted(check: str, active: Sequence[int], xs: Leaves, vs: Leaves, ws: Leaves) -> tuple[Any, Any]:
            function = lambda some: self.f([dict(zip(active, some)).get(i, x) for i, x in enumerate(xs)])
            some, along = [xs[i] for i in active], [vs[i] for i in active]
            with self.checking(check):
                return self.f.pull(function, some, ws), self.f.push(function, some, along)

        each = jax.jit(lambda *point: [restricted(*pair, *point) for pair in zip(checks, chosen)])
        for check, active, (reverse, forward) in zip(
            checks, chosen, each(self.xs, self.vs, self.ws) if subsets else ()
        ):
            expected = self.at(self.xs, _only(self.vs, active), self.ws)
            pulled, names = [expected["pulled"][i] for i in active], [self.f.inputs[i] for i in active]
            self.agree(f"reverse mode {check}", reverse[1], pulled, [f"the cotangent of {name}" for name in names])
            self.agree(f"forward mode {check}", forward[1], expected["pushed"], self._tangent_names)
            self.agree(f"the value {check}", [*reverse[0], *forward[0]], expected["plain"] * 2, self.f.outputs * 2)

    def eager(self) -> None:
        xs, names = [jnp.asarray(x) for x in self.xs], [f"the cotangent of {name}" for name in self.f.inputs]
        with self.checking("running without jit"):
            self.agree("the value without jit, against jit", self.f(xs), self.base["plain"], self.f.outputs)
            pushed = self.f.push(self.f, xs, self.vs)[1]
            self.agree("forward mode without jit, against jit", pushed, self.base["pushed"], self._tangent_names)
            _, pullback = vjp(self.f, xs, config=self.f.config)
            for check in ("reverse mode without jit, against jit", "reuse of a pullback"):
                self.agree(check, pullback(self.ws)[0], self.base["pulled"], names)


def _only(vs: Leaves, chosen: Sequence[int]) -> list[np.ndarray]:
    return [np.asarray(v) if i in chosen else np.zeros_like(v) for i, v in enumerate(vs)]


def _products(first: Leaves, second: Leaves) -> np.ndarray:
    """The terms of JAX's pairing of cotangents with tangents, which conjugates neither."""
    return np.concatenate([np.real(np.asarray(a * b)).astype(np.float64).ravel() for a, b in zip(first, second)])


def _at(index: tuple[int, ...]) -> str:
    return f" at {list(index)}" if index else ""
