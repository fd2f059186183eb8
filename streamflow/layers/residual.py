"""The residual stream of a pre-norm transformer."""

from torch import Tensor

from ..kernels.fusion import activate
from ..kernels.operands import Activation, Fusion
from .basic import Linear, RMSNorm


class Residual:
    """A running sum, to which no term is added by a kernel of its own.

    The product that makes a term adds it if it can, and otherwise the next norm does.
    """

    def __init__(self, x: Tensor, pending: Tensor | None = None) -> None:
        self._sum = x
        self._pending = pending

    @property
    def rows(self) -> int:
        return len(self._sum)

    @property
    def is_summed(self) -> bool:
        return self._pending is None

    def total(self) -> Tensor:
        if self._pending is not None:
            self._sum = self._pending.add_(self._sum)
            self._pending = None
        return self._sum

    def replace(self, total: Tensor) -> None:
        self._sum = total
        self._pending = None

    def of_rows(self, rows: slice) -> "Residual":
        pending = None if self._pending is None else self._pending[rows].contiguous()
        return Residual(self._sum[rows].contiguous(), pending)

    def normed(self, norm: RMSNorm) -> Tensor:
        if self._pending is None:
            return norm(self._sum)
        self._sum, normed = norm.of_sum(self._pending, self._sum)
        self._pending = None
        return normed

    def project(
        self, norm: RMSNorm, linear: Linear, activation: Activation | None = None
    ) -> Tensor:
        """Returns `activation(linear(norm(sum)))`."""
        if not linear.fuses(self._sum):
            return activate(linear(self.normed(norm)), activation)
        if self._pending is None:
            return linear.fused(self._sum, Fusion(norm.parameters, activation))
        return linear.fused(self.normed(norm), Fusion(None, activation))

    def add(self, term: Tensor, scale: Tensor | None = None) -> None:
        """Adds `scale * term`. It may write to `term` later."""
        total = self.total()
        if scale is None:
            self._pending = term
        else:
            self._sum = total.addcmul(term, scale)

    def add_product(self, linear: Linear, x: Tensor, scale: Tensor | None = None) -> None:
        """Adds `scale * linear(x)`."""
        if linear.fuses(x):
            self._sum = linear.fused(x, Fusion(scale=scale, residual=self.total()))
        else:
            self.add(linear(x), scale)
