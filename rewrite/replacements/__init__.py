"""The fused operators. Importing this package registers them as ``torch.ops.rewrite.*``.

Their schemas are a stored format: saved programs call them, so an argument may be added at the
end, with a default, but never moved or removed.
"""

from rewrite.replacements import backends, gradients
from rewrite.replacements.operators import OPERATORS
from rewrite.replacements.selection.registration import register

for _operator in OPERATORS.values():
    _operator.implementations.extend(backends.implementations(_operator))
    register(_operator, gradients.RECORDING.get(_operator.name))
