"""What a cache was prepared for, and how the arguments of a call differ from that."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from .. import _compat
from ..errors import CacheMismatchError

_WAY_OUT = "Prepare another cache for these arguments, or use jax.jit with a transform, which compiles as needed."


def is_dynamic(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct, jax.Ref, int, float, complex))


class Whole:
    """An argument that is static as a whole, and so one leaf."""

    def __init__(self, value: Any) -> None:
        self.value = value
        # What it holds now, since the caller may change a list, a dict or a NumPy array in place.
        leaves, self.tree = jax.tree.flatten(value)
        self.leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]


def of_dynamic_leaves(function: Callable[..., Any], primals: Sequence[Any]) -> tuple[Callable[..., Any], Any]:
    """``function`` with the leaves that are not arrays or numbers fixed, and ``primals`` with ``None`` for those."""
    leaves, tree = jax.tree.flatten(primals)

    def of_dynamic(*dynamic: Any) -> Any:
        given = iter(jax.tree.leaves(dynamic))
        return function(*tree.unflatten([next(given) if is_dynamic(leaf) else leaf for leaf in leaves]))

    of_dynamic.__name__ = function.__name__
    return of_dynamic, tree.unflatten([leaf if is_dynamic(leaf) else None for leaf in leaves])


class CallSignature:
    """The tree of a call's arguments, the type of each array or number in it, and the value of every other leaf."""

    def __init__(self, args: Sequence[Any], names: Sequence[str], static_positions: Sequence[int]) -> None:
        self.names, self.static_positions = names, static_positions
        paths_and_leaves, self.tree = jax.tree.flatten_with_path(self._wrap(args))
        self.paths = [path for path, _ in paths_and_leaves]
        self.static = {i: leaf for i, (_, leaf) in enumerate(paths_and_leaves) if not is_dynamic(leaf)}
        self.specs = {i: _spec(leaf) for i, (_, leaf) in enumerate(paths_and_leaves) if i not in self.static}

    def _wrap(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(Whole(arg) if position in self.static_positions else arg for position, arg in enumerate(args))

    def dynamic_specs(self) -> tuple[Any, ...]:
        """The arguments' types, with ``None`` for what is static."""
        return self.tree.unflatten([self.specs.get(i) for i in range(len(self.paths))])

    def restore(self, dynamic: Sequence[Any]) -> tuple[Any, ...]:
        """Put the static leaves back."""
        given = iter(jax.tree.leaves(tuple(dynamic)))
        leaves = [self.static[i] if i in self.static else next(given) for i in range(len(self.paths))]
        return self.tree.unflatten([leaf.value if isinstance(leaf, Whole) else leaf for leaf in leaves])

    def dynamic_part(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """``args`` with ``None`` for what is static, having checked the structure and the static values."""
        if len(args) != len(self.names):
            raise CacheMismatchError(
                f"This cache takes {len(self.names)} argument(s), ({', '.join(self.names)}), but got {len(args)}."
            )
        leaves, tree = jax.tree.flatten(self._wrap(args))
        if tree != self.tree:
            raise self._structure_mismatch(args)
        for i, prepared in self.static.items():
            if not _same(prepared, leaves[i]):
                raise self._mismatch(self.paths[i], _describe(prepared), _describe(leaves[i]))
            leaves[i] = None
        return tree.unflatten(leaves)

    def check_types(self, dynamic: Sequence[Any], shardings: bool = False) -> None:
        """Check the shape and dtype of each leaf of a ``dynamic_part``."""
        for (i, spec), leaf in zip(self.specs.items(), jax.tree.leaves(tuple(dynamic))):
            got = jax.typeof(leaf) if is_dynamic(leaf) and not isinstance(leaf, jax.ShapeDtypeStruct) else None
            if got is None or got.shape != spec.shape or got.dtype != spec.dtype:
                raise self._mismatch(self.paths[i], _describe(spec), _describe(leaf) if got else repr(leaf))
            if shardings and _is_committed(leaf):
                expected = getattr(spec, "sharding", None) or jax.device_put(0).sharding
                if not leaf.sharding.is_equivalent_to(expected, leaf.ndim):
                    raise self._mismatch(self.paths[i], str(expected), str(leaf.sharding))

    def describe(self) -> str:
        """The arguments in brief."""
        parts = []
        for name, arg in zip(self.names, self.tree.unflatten(range(len(self.paths)))):
            indices = jax.tree.leaves(arg)
            if isinstance(arg, int):
                parts.append(f"{name}: {_describe(self.specs[arg] if arg in self.specs else self.static[arg])}")
            else:
                size = sum(int(np.prod(self.specs[i].shape)) for i in indices if i in self.specs)
                parts.append(f"{name}: {type(arg).__name__} of {len(indices)} leaves, {size:,} numbers")
        return "; ".join(parts)

    def _name(self, path: Sequence[Any]) -> str:
        return self.names[path[0].idx] + keystr(tuple(path[1:]))

    def _mismatch(self, path: Sequence[Any], prepared: str, got: str) -> CacheMismatchError:
        return CacheMismatchError(
            f"The cache was prepared with {prepared} at {self._name(path)}, but got {got}. {_WAY_OUT}"
        )

    def _structure_mismatch(self, args: Sequence[Any]) -> CacheMismatchError:
        """Descend both trees to the first node where they part."""
        prepared = self.tree.unflatten([self.specs.get(i, self.static.get(i)) for i in range(len(self.paths))])
        got, path = self._wrap(args), []
        while True:
            (ours, our_node), (theirs, their_node) = _children(prepared), _children(got)
            if our_node != their_node:
                break
            each = zip(ours, theirs)
            differing = (pair for pair in each if jax.tree.structure(pair[0][1]) != jax.tree.structure(pair[1][1]))
            ((key,), prepared), (_, got) = next(differing)
            path.append(key)
        our_keys, their_keys = ({keystr(key) for key, _ in children} for children in (ours, theirs))
        changes = [f"missing {self._name(path)}{key}" for key in sorted(our_keys - their_keys) if key]
        changes += [f"unexpected {self._name(path)}{key}" for key in sorted(their_keys - our_keys) if key]
        detail = f" ({', '.join(changes[:6])})" if changes else ""
        return self._mismatch(path, _describe_node(prepared, our_node), _describe_node(got, their_node) + detail)


def _children(node: Any) -> tuple[Any, Any]:
    seen: list[Any] = []

    def is_child(candidate: Any) -> bool:
        seen.append(candidate)
        return len(seen) > 1

    return jax.tree.flatten_with_path(node, is_leaf=is_child)


def _is_committed(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, _compat.Tracer) and leaf.committed


def _spec(leaf: Any) -> Any:
    if isinstance(leaf, jax.Ref):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=leaf.sharding, weak_type=leaf.weak_type)
    aval = jax.typeof(leaf)
    sharding = leaf.sharding if _is_committed(leaf) else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _same(prepared: Any, got: Any) -> bool:
    if isinstance(prepared, Whole):
        return prepared.tree == got.tree and all(map(_same, prepared.leaves, got.leaves))
    if prepared is got:
        return True
    if type(prepared) is not type(got):  # 1, 1.0 and True are equal, but do not trace alike
        return False
    if isinstance(prepared, (np.ndarray, jax.Array, numbers.Number)):
        ours, theirs = np.asarray(prepared), np.asarray(got)
        return ours.dtype == theirs.dtype and np.array_equal(ours, theirs, equal_nan=ours.dtype.kind in "fc")
    return bool(prepared == got)


def _describe(leaf: Any) -> str:
    if isinstance(leaf, Whole) or not is_dynamic(leaf):
        return f"the static value {leaf.tree.unflatten(leaf.leaves) if isinstance(leaf, Whole) else leaf!r}"
    typed = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return f"{typed.dtype}{list(typed.shape)} (shape {typed.shape})"


def _describe_node(node: Any, one_level: Any) -> str:
    if node is None or not (jax.tree_util.treedef_is_leaf(one_level) and one_level.num_leaves == 1):
        return f"the structure {one_level}"
    return _describe(node)
