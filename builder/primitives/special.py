"""Special functions whose derivatives are again special functions."""

from ..ir.node import Primitive

# Special(x, name, order), in float64. `name` is "erfinv", "ndtri" or "gammaln", as in SciPy. For
# gammaln, `order` says which derivative it is: 1 is digamma. For the others it is 0.
Special = Primitive("Special", lambda x, name, order: (x.dtype, x.dims), elementwise=True)
