"""Calls from a kernel back to Python, so that a loop with a check like Equinox's ``error_if`` can still be native."""

import ctypes
import dataclasses
import secrets
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..code.buffers import ALIGNMENT, round_up

_alive: weakref.WeakValueDictionary[int, "Callback"] = weakref.WeakValueDictionary()
_last_error = threading.local()  # keeps the message until XLA has copied it


@dataclasses.dataclass(eq=False)
class Callback:
    """Its operands and then its results lie in one block of memory, each row-major. It lasts while it is held."""

    function: Callable[..., Sequence[Any]]
    operands: Sequence[Any]  # avals
    results: Sequence[Any]

    def __post_init__(self) -> None:
        sizes = [round_up(aval.size * aval.dtype.itemsize, ALIGNMENT) for aval in (*self.operands, *self.results)]
        *self.offsets, self.size = np.cumsum([0, *sizes]).tolist()
        # Not a counter, or an executable from another process would find the wrong callback under its key.
        self.key = secrets.randbits(63)
        _alive[self.key] = self

    def run(self, address: int) -> None:
        memory = (ctypes.c_char * self.size).from_address(address)
        each = zip((*self.operands, *self.results), self.offsets)
        arrays = [np.ndarray(aval.shape, aval.dtype, memory, offset) for aval, offset in each]
        count = len(self.operands)
        for place, result in zip(arrays[count:], self.function(*map(np.copy, arrays[:count])), strict=True):
            result = np.asarray(result)
            if (result.shape, result.dtype) != (place.shape, place.dtype):
                raise RuntimeError(
                    f"A callback must return {place.dtype}{list(place.shape)}, as it declared, "
                    f"but returned {result.dtype}{list(result.shape)}."
                )
            place[...] = result


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
def dispatch(key: int, address: int) -> int | None:
    """Null, or the address of a message."""
    try:
        if (callback := _alive.get(key)) is None:
            raise RuntimeError("This executable calls a Python function, which is not in this process.")
        callback.run(address)
    except BaseException:  # it cannot pass through machine code
        _last_error.text = ctypes.create_string_buffer(f"A callback failed: {traceback.format_exc()}".encode())
        return ctypes.addressof(_last_error.text)
    return None
