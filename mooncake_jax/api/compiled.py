"""The object that every ``prepare_*`` returns: one traced, compiled function, and checks on what it is given."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _compat
from ..config import Config
from ..debug.watch import reported
from ..errors import CacheMismatchError
from ..target import compiling_for, target_of
from .signatures import CallSignature


class PreparedCache:
    """A derivative that was traced, built and compiled once, for one signature. Call it like a function."""

    def __init__(
        self,
        title: str,
        function: Callable[..., Any],
        signature: CallSignature,
        keywords: Sequence[str],
        config: Config,
    ) -> None:
        started = time.perf_counter()
        self._title, self._signature, self._keywords, self._config = title, signature, keywords, config
        self._plain_results: dict[int, Any] = {}  # by position, the leaves of the result that are not arrays
        specs = signature.dynamic_specs()

        def derivative(*dynamic: Any) -> Any:
            leaves, self._result_tree = jax.tree.flatten(function(*signature.restore(dynamic)))
            self._plain_results = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, jax.Array)}
            return self._result_tree.unflatten([None if i in self._plain_results else x for i, x in enumerate(leaves)])

        with compiling_for(target_of(jax.tree.leaves(specs))):
            self._traced = jax.jit(derivative).trace(*specs)
        self._buffers: _Buffers | None = None
        if config.reuse_buffers:
            # Donated and unused, the buffers give XLA somewhere to write the results.
            into_buffers = jax.jit(lambda buffers, *args: self._replay(args), donate_argnums=0, keep_unused=True)
            self._buffers = _Buffers(_result_specs(self._traced, specs))
            self._compiled = into_buffers.lower(self._buffers.specs, *specs).compile()
        else:
            self._compiled = self._traced.lower().compile()
        needs_python = signature.static or self._plain_results or config.reuse_buffers or config.debug
        self._direct = None if needs_python else _compat.direct_call(self._compiled)
        self._seconds = time.perf_counter() - started

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or self._keywords:
            if kwargs.keys() != set(self._keywords):
                raise CacheMismatchError(
                    f"This cache was prepared with the keyword arguments {self._keywords}, but got {list(kwargs)}. "
                    "Give examples of the function's keyword arguments as kwargs={...} when preparing it."
                )
            args = (*args, *map(kwargs.get, self._keywords))
        if self._direct is not None and _compat.is_top_level():
            # The executable checks its arguments faster than Python can. Our checks only say what is wrong.
            try:
                return self._direct(*args)
            except (TypeError, ValueError):
                if not any(isinstance(leaf, _compat.Tracer) for leaf in jax.tree.leaves(args)):
                    self._explain_failure(self._signature.dynamic_part(args))
                    raise
        dynamic = self._signature.dynamic_part(args)
        return self._with_plain_results(reported(self._config, lambda: self._checked_call(dynamic)))

    def _checked_call(self, dynamic: Sequence[Any]) -> Any:
        self._signature.check_types(dynamic)
        if not _compat.is_top_level():
            return self._replay(dynamic)
        try:
            if self._buffers is None:
                return self._compiled(*dynamic)
            return self._buffers.call(self._compiled, dynamic)
        except ValueError:
            self._explain_failure(dynamic)
            raise

    def _explain_failure(self, dynamic: Sequence[Any]) -> None:
        try:
            self._signature.check_types(dynamic, shardings=True)
        except TypeError as mismatch:
            raise mismatch from None

    def _replay(self, dynamic: Sequence[Any]) -> Any:
        jaxpr = self._traced.jaxpr
        results = _compat.eval_jaxpr(_compat.open_jaxpr(jaxpr), jaxpr.consts, *jax.tree.leaves(tuple(dynamic)))
        return jax.tree.structure(self._traced.out_info).unflatten(results)

    def _with_plain_results(self, results: Any) -> Any:
        if not self._plain_results:
            return results
        arrays, plain = iter(jax.tree.leaves(results)), self._plain_results
        return self._result_tree.unflatten(
            [plain[i] if i in plain else next(arrays) for i in range(self._result_tree.num_leaves)]
        )

    def memory_analysis(self) -> Any:
        """XLA's account of the memory that one call needs, as from ``jax.stages.Compiled.memory_analysis``."""
        return self._compiled.memory_analysis()

    def __repr__(self) -> str:
        text = f"{self._title}({self._signature.describe()}), built in {self._seconds:.2f} s"
        if (memory := self.memory_analysis()) is not None:
            temporary, results = in_units(memory.temp_size_in_bytes), in_units(memory.output_size_in_bytes)
            text += f"; memory: {temporary} temporary, {results} results"
        return f"<{text}>"


class _Buffers:
    """The arrays that a cache last returned to each thread, which its next call writes over."""

    def __init__(self, specs: list[jax.ShapeDtypeStruct]) -> None:
        self.specs = specs
        self._last = threading.local()

    def call(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        last = getattr(self._last, "arrays", None) or [None] * len(self.specs)
        in_use = {_address(leaf) for leaf in jax.tree.leaves(tuple(args)) if isinstance(leaf, jax.Array)}
        buffers = [
            _empty(spec) if array is None or array.is_deleted() or _address(array) in in_use else array
            for array, spec in zip(last, self.specs)
        ]
        results = compiled(buffers, *args)
        for array in buffers:
            if not array.is_deleted():  # a NumPy view kept it from being donated, and keeps its memory alive
                array.delete()
        self._last.arrays = [leaf for leaf in jax.tree.leaves(results) if _has_buffer(leaf)]
        return results


def _has_buffer(leaf: Any) -> bool:
    return not jnp.issubdtype(leaf.dtype, jax.dtypes.extended) and leaf.size > 0


def _address(array: jax.Array) -> int | None:
    if not _has_buffer(array) or array.is_deleted():
        return None
    single = array if len(array.sharding.device_set) == 1 else array.addressable_data(0)
    return single.unsafe_buffer_pointer()


def _result_specs(traced: Any, specs: Any) -> list[jax.ShapeDtypeStruct]:
    results = jax.tree.leaves(traced.out_info)
    if any(getattr(spec, "sharding", None) is not None for spec in jax.tree.leaves(specs)):
        # Where the results will lie is the compiler's choice, so ask it.
        shardings = jax.tree.leaves(traced.lower().compile().output_shardings)
    else:
        shardings = [None] * len(results)
    return [jax.ShapeDtypeStruct(r.shape, r.dtype, sharding=s) for r, s in zip(results, shardings) if _has_buffer(r)]


def _empty(spec: jax.ShapeDtypeStruct) -> jax.Array:
    """A new buffer, made without compiling anything."""
    zeros = np.zeros(spec.shape, spec.dtype)
    if spec.sharding is None or len(spec.sharding.device_set) == 1:
        return jax.device_put(zeros, spec.sharding, may_alias=False)
    return jax.make_array_from_callback(spec.shape, spec.sharding, lambda index: zeros[index].copy())


def in_units(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:  # above that, three digits would round to 1e+03
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"
