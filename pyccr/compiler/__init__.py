"""The `torch.compile` back ends "pyccr" and "pyccr_eager", and their FX pass.

`import pyccr` does not load this package. torch finds the back ends through the package's entry points.
"""

from pyccr.compiler.backends import compile_for_eager, compile_with_inductor
from pyccr.compiler.folding import fold_resampling

__all__ = ["compile_for_eager", "compile_with_inductor", "fold_resampling"]
