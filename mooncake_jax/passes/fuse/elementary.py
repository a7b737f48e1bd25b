"""Functions of each element for which a back end has a faster formula than XLA."""

import numpy as np

from ...ir.graph import Graph
from ...ir.program import Op
from ...ir.rewriter import Rewrite, pattern
from ...ops.elementary import erfc, logistic

_KERNELS = {"logistic": logistic, "erfc": erfc}


@pattern(*_KERNELS, jit=True, frozen=True)
def faster_function(op: Op, graph: Graph) -> Rewrite | None:
    is_plain = op.outputs[0].aval.dtype == np.float32 and op.params.get("accuracy") is None
    return Rewrite(op.inputs, _KERNELS[op.name]) if is_plain else None
