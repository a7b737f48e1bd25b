"""Source lines, name scopes and tracebacks."""

import os
from typing import Any

import jax
from jax._src import (
    source_info_util,
    traceback_util,
)

from .types import SourceInfo

current_source = source_info_util.current
current_scopes = source_info_util.current_name_stack
outside_scopes = source_info_util.reset_name_stack
# A context in which profiles show the next scope as `jvp(scope)`, `transpose(scope)` and so on.
transform_scope = source_info_util.transform_name_stack
# Leaves JAX's frames and ours out of the traceback of an error in user code.
api_boundary = traceback_util.api_boundary
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
source_info_util.register_exclusion(_OUR_FOLDER)
traceback_util.register_exclusion(_OUR_FOLDER)


def at_source(source: SourceInfo) -> Any:
    """A context in which new equations are attributed to ``source``."""
    names = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=names)


def inside_scopes(outer: Any) -> Any:
    """A context in which the name scopes are ``outer`` and then the current ones."""
    return source_info_util.set_name_stack(outer + current_scopes())


def with_scope(source: SourceInfo, name: str) -> SourceInfo:
    return source.replace(name_stack=source.name_stack.extend(name))


def in_only_scope(source: SourceInfo, name: str) -> SourceInfo:
    return source.replace(name_stack=source_info_util.new_name_stack(name))


def outermost_scope(source: SourceInfo) -> str | None:
    return next((scope.name for scope in source.name_stack.stack), None)


def inlined_source(call: SourceInfo, inner: SourceInfo, keep_line: bool) -> SourceInfo:
    traceback = inner.traceback if keep_line else call.traceback
    return source_info_util.SourceInfo(traceback, call.name_stack + inner.name_stack)


def user_line(source: SourceInfo) -> str | None:
    """``file:line (function)`` for the innermost frame that is neither JAX's nor ours."""
    frame = source_info_util.user_frame(source.traceback)
    return None if frame is None else f"{frame.file_name}:{frame.start_line} ({frame.function_name})"


def defined_in_jax(debug_info: Any) -> str | None:
    """``"nn/functions.py:relu"`` and the like for one of JAX's own functions, otherwise ``None``."""
    name, _, place = (debug_info.func_src_info or "").partition(" at ")
    if not place.startswith(_JAX_FOLDER):
        return None
    file = place.removeprefix(_JAX_FOLDER).rpartition(":")[0].replace(os.sep, "/")
    return f"{file.removeprefix('_src/')}:{name}"
