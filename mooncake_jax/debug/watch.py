"""Checking the results of a pass. While they are finite, that costs one reduction over them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching, mlir
from jax.sharding import get_abstract_mesh

from .. import _compat
from ..config import Config
from ..errors import NonFiniteError
from ..ir.program import Program
from ..ir.types import is_differentiable
from .blame import is_non_finite
from .diagnosis import HEADLINE, Pass, Subject, diagnose

# Both give True, or raise. The first looks at the results where they are, and only then calls the second on the host.
_check_p = _compat.Primitive("mooncake_check_finite")
_report_p = _compat.Primitive("mooncake_report_non_finite")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Watch:
    """A program and its arguments, kept for replaying. With debugging off it has neither, and checks nothing."""

    args: list[Any] = dataclasses.field(default_factory=list)
    subject: Subject | None = dataclasses.field(default=None, metadata={"static": True})
    passed: Any = None  # the answer of the check before

    @staticmethod
    def over(
        program: Program,
        args: Sequence[Any],
        active: Sequence[bool],
        wanted: Sequence[bool],
        config: Config,
        names: Callable[[], tuple[Sequence[str], Sequence[str]]],
    ) -> "Watch":
        """``names`` gives what to call each input and each output."""
        if not config.debug:
            return Watch()
        traced = [const for const in program.consts() if const.is_traced and not _compat.is_ref(const.aval)]
        inputs, outputs = names()
        others = ["a value that is not being differentiated"] * len(traced)
        subject = Subject(
            program.hoisted(traced), [*[False] * len(traced), *active], wanted, config, [*others, *inputs], outputs
        )
        return Watch([*(const.value for const in traced), *args], subject, np.True_)

    def outputs(self, outputs: Sequence[Any]) -> tuple[list[Any], "Watch"]:
        """The program's outputs, the wanted ones checked, and a watch whose checks come after that one."""
        if self.subject is None:
            return list(outputs), self
        outputs, passed = self._checked("forward", outputs, ())
        return outputs, dataclasses.replace(self, passed=passed)

    def tangents(self, tangents: Sequence[Any], seeds: Sequence[Any]) -> list[Any]:
        """A tangent or ``None`` for each output, checked. ``seeds`` are the tangents of the active inputs."""
        return list(tangents) if self.subject is None else self._checked("tangent", tangents, seeds)[0]

    def cotangents(self, cotangents: Sequence[Any], seeds: Sequence[Any]) -> list[Any]:
        """A cotangent or ``None`` for each input, checked. ``seeds`` are the cotangents of the wanted outputs."""
        return list(cotangents) if self.subject is None else self._checked("reverse", cotangents, seeds)[0]

    def _checked(self, which: Pass, values: Sequence[Any], seeds: Sequence[Any]) -> tuple[list[Any], Any]:
        subject: Any = self.subject
        flags = subject.active[len(self.args) - len(values) :] if which == "reverse" else subject.wanted
        results = [np.float32(0) if value is None else value for value, flag in zip(values, flags) if flag]
        check = _Check(subject, which, len(results), jax.enable_x64.value, get_abstract_mesh().manual_axes)
        passed = _check_p.bind(*map(_as_data, (*results, *self.args, *seeds)), self.passed, check=check)
        if not isinstance(passed, _compat.Tracer):
            return list(values), passed
        # The check is an ordinary op, which is dropped unless something needs its answer.
        tied = lambda value: lax.select(passed, value, jnp.zeros_like(value))
        return [tied(value) if flag and value is not None else value for value, flag in zip(values, flags)], passed


def _as_data(value: Any) -> Any:
    aval = jax.typeof(value)
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(value)
    return lax.stop_gradient(value) if is_differentiable(aval) else value


@_compat.cached_weakly
@dataclasses.dataclass(frozen=True, eq=False)
class _Check:
    """Its operands are the results, the program's arguments, the seeds, and the answer of the check before."""

    subject: Subject
    which: Pass
    count: int  # of results
    x64: bool
    mesh_axes: tuple[Any, ...]  # those of a shard_map around it
    mapped: tuple[Sequence[int | None], ...] = ()  # for each vmap around it, outermost first, the operands' axes
    transient = True

    def __repr__(self) -> str:
        return self.which

    def __call__(self, *operands: Any) -> Any:
        if not _any_non_finite(operands[: self.count]):
            return np.True_
        values = [np.asarray(operand) for operand in operands[:-1]]
        examples: list[int] = []
        for dims in self.mapped:
            size = next(x.shape[dim] for x, dim in zip(values, dims) if dim is not None)
            for example in range(size):
                taken = [x if dim is None else np.take(x, example, dim) for x, dim in zip(values, dims)]
                if _any_non_finite(taken[: self.count]):
                    values, examples = taken, [*examples, example]
                    break
        avals = self.subject.program.in_avals
        with jax.enable_x64(self.x64), _compat.outside_any_trace():
            args = [*map(_from_data, values[self.count :], avals)]
            message = diagnose(self.subject, self.which, args, values[self.count + len(avals) :], values[: self.count])
        if self.mesh_axes:
            message += f" This is shard {examples.pop(0)} of a shard_map."
        raise NonFiniteError(message + (f" This is example {examples} of a vmap." if examples else ""))


def _any_non_finite(arrays: Sequence[Any]) -> bool:
    return any(is_non_finite(np.asarray(array)).any() for array in arrays)


def _from_data(value: Any, aval: _compat.Aval) -> Any:
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(value, impl=_compat.key_impl(aval.dtype)) if is_key else value


def _on_device(*operands: Any, check: _Check) -> Any:
    finite = jnp.array([jnp.isfinite(x).all() for x in operands[: check.count]], bool).all()
    if not (axes := check.mesh_axes):
        return lax.cond(finite, lambda: np.True_, lambda: _report_p.bind(*operands, check=check))

    # If one device raised alone, the others would wait for it at their next collective, until XLA ended the process.
    def varying(x: Any) -> Any:
        return _compat.pvary(x, tuple(axis for axis in axes if axis not in jax.typeof(x).mat.varying))

    def report() -> Any:
        shards = [lax.all_gather(varying(x), axes) for x in operands]
        return _report_p.bind(*shards, check=dataclasses.replace(check, mapped=((0,) * len(shards), *check.mapped)))

    return lax.cond(lax.pmin(varying(jnp.int32(finite)), axes) > 0, lambda: np.True_, report)


def _batch(args: Sequence[Any], dims: Sequence[Any], *, check: _Check) -> Any:
    return _check_p.bind(*args, check=dataclasses.replace(check, mapped=(dims, *check.mapped))), None


for _primitive in (_check_p, _report_p):
    _primitive.def_impl(lambda *operands, check: check(*operands))
    _primitive.def_abstract_eval(lambda *avals, check: jax.typeof(np.True_))
batching.primitive_batchers[_check_p] = _batch
mlir.register_lowering(_check_p, mlir.lower_fun(_on_device, multiple_results=False), cacheable=False)
mlir.register_lowering(
    _report_p, lambda ctx, *operands, check: _compat.lower_host_call(ctx, check, operands), cacheable=False
)


def reported(config: Config, function: Callable[[], Any]) -> Any:
    """``function()``, which runs compiled checks. If one fails, its error is taken back out of JAX's."""
    if not (config.debug and _compat.is_top_level()):
        return function()
    try:
        return jax.block_until_ready(function())
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        _, found, rest = str(error).rpartition(HEADLINE)
        if not found:
            raise
        _compat.forget_failed_callbacks()
        raise NonFiniteError(HEADLINE + rest.splitlines()[0]) from None
