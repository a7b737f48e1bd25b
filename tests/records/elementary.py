from jax import lax

from . import Record, uniform

RECORDS = [
    Record(name, getattr(lax, name), [(uniform(0.2, 0.8, 2, 3),)])
    for name in ["sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "logistic", "tanh", "sin", "cos"]
]
