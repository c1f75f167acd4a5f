"""Optimizers, with the defaults and the arithmetic of torch.optim.

ONNX Runtime fuses no elementwise work, so each operator on a weight is a pass over memory. All
that can be is therefore worked out on scalars.
"""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from ..builder import ops
from ..builder.dtypes import DType
from ..builder.errors import Error
from ..builder.importer.single import op
from ..builder.ir.tensor import Tensor

Named: TypeAlias = Mapping[str, Tensor]
# Keeps a running sum in the state, from 0: (name, decay, term) gives decay * sum + term.
Accumulate: TypeAlias = Callable[[str, float, Tensor], Tensor]
# The joint norm of the old sums of one kind, such as "momentum", or for "" of the weights.
NormOf: TypeAlias = Callable[[str], Tensor]

# The largest gradient whose square is finite in float32.
_LARGEST_ROOT = 2e19
# Less than half the gap between the two largest float32 numbers, so adding it overflows none.
HARMLESS = 1e30


def check_range(name: str, value: object, below: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise Error(f"{name} must be a number, not {value!r:.60}.")
    if not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"less than {below}"
        raise Error(f"{name} must be 0 or more and {limit}, not {value}.")


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise Error(f"{name} must be an int of {least} or more, not {value!r:.60}.")


@dataclass(frozen=True)
class Optimizer(ABC):
    # The file takes the rate as an input. This is what a Trainer feeds unless told otherwise.
    learning_rate: float = 1e-3

    def __post_init__(self) -> None:
        check_range("learning_rate", self.learning_rate)

    @abstractmethod
    def _update(
        self, weights: Named, gradients: Named, rate: Tensor, accumulate: Accumulate
    ) -> dict[str, Tensor]:
        """The next weights. `rate` has the widest of their dtypes."""

    @abstractmethod
    def _largest_change(self, gradient: Tensor, rate: Tensor, norm_of: NormOf) -> Tensor:
        """A bound on what an update adds to any number, from the norm of the gradients.

        It may count on a finite state that this optimizer has made. Each use of `norm_of` is one
        more pass over memory in every step.
        """


@dataclass(frozen=True)
class SGD(Optimizer):
    """Update weights by gradient descent, as `torch.optim.SGD` does. Pass it to `save_step`.

    Args:
        learning_rate: The default factor of each update. You can change it while training.
        momentum: The share of the last update's velocity that is kept, such as 0.9.
        weight_decay: This many times each weight is added to its gradient.
        nesterov: If true, use Nesterov's form of momentum.

    Example:
        >>> g = og.Graph()
        >>> w = g.weight("w", np.float32([1]))
        >>> step = og.train.save_step(g, "step.onnx", og.sum(w * w), w, og.train.SGD(0.25))
        >>> [float(loss) for loss in og.train.Trainer(step).fit([{}] * 3)]
        [1.0, 0.25, 0.0625]
    """

    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("momentum", self.momentum)
        check_range("weight_decay", self.weight_decay)
        if self.nesterov and not self.momentum:
            raise Error(
                "nesterov needs a momentum above 0. Give one, such as 0.9, or leave nesterov out."
            )

    def _update(
        self, weights: Named, gradients: Named, rate: Tensor, accumulate: Accumulate
    ) -> dict[str, Tensor]:
        updated = {}
        for name, w in weights.items():
            g = gradients[name] + w * self.weight_decay if self.weight_decay else gradients[name]
            if self.momentum:
                velocity = accumulate(f"momentum/{name}", self.momentum, g)
                g = g + velocity * self.momentum if self.nesterov else velocity
            updated[name] = w - g * ops.astype(rate, w.dtype)
        return updated

    def _largest_change(self, gradient: Tensor, rate: Tensor, norm_of: NormOf) -> Tensor:
        if self.weight_decay:
            gradient = gradient + norm_of("") * self.weight_decay
        if self.momentum:
            gradient = (gradient + norm_of("momentum") * self.momentum) * (1 + self.momentum)
        return gradient * (1 + rate)


@dataclass(frozen=True)
class Adam(Optimizer):
    """Update weights by Adam, as `torch.optim.Adam` does. It is the default of `save_step`.

    Args:
        learning_rate: About how far a weight moves in one update. You can change it while training.
        betas: How slowly the running means of the gradient and of its square forget.
        eps: What is added to the root of the mean square, so that nothing is divided by 0.
        weight_decay: This many times each weight is added to its gradient.

    Example:
        >>> g = og.Graph()
        >>> w = g.weight("w", np.float32([1]))
        >>> step = og.train.save_step(g, "step.onnx", og.sum(100 * w), w, og.train.Adam(0.1))
        >>> [round(float(loss)) for loss in og.train.Trainer(step).fit([{}] * 3)]
        [100, 90, 80]
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise Error(f"betas must be two numbers, such as (0.9, 0.999), not {self.betas!r:.60}.")
        for beta in self.betas:
            check_range("each of betas", beta, below=1)
        check_range("eps", self.eps)
        check_range("weight_decay", self.weight_decay)

    def _decayed(self, w: Tensor, g: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        return w, g + w * self.weight_decay

    def _update(
        self, weights: Named, gradients: Named, rate: Tensor, accumulate: Accumulate
    ) -> dict[str, Tensor]:
        # The state holds decayed sums, not means, which saves two passes. Dividing by the same
        # sum of ones gives the means with Adam's bias correction.
        beta1, beta2 = self.betas
        one = ops.ones_like(rate)
        root = ops.sqrt(accumulate("count2", beta2, one))
        stride, floor = rate * root / accumulate("count1", beta1, one), root * self.eps
        updated = {}
        for name, w in weights.items():
            g = gradients[name]
            if self.weight_decay:
                w, g = self._decayed(w, g, ops.astype(rate, w.dtype))
            first = accumulate(f"sum1/{name}", beta1, g)
            second = accumulate(f"sum2/{name}", beta2, g * g)
            direction = first / (ops.sqrt(second) + ops.astype(floor, w.dtype))
            updated[name] = w - direction * ops.astype(stride, w.dtype)
        return updated

    def _largest_change(self, gradient: Tensor, rate: Tensor, norm_of: NormOf) -> Tensor:
        decayed, gradient = self._decay_bounds(gradient, rate, norm_of)
        # The squares of all earlier gradients were finite, which bounds their sum.
        first: Tensor | float = _LARGEST_ROOT / (1 - self.betas[0])
        if not _LARGEST_ROOT / (1 - self.betas[0]) < HARMLESS / 10 * self.eps:
            first = norm_of("sum1") + gradient
        return decayed + gradient * gradient + (1 + rate) * first / self.eps

    def _decay_bounds(
        self, g: Tensor, rate: Tensor, norm_of: NormOf
    ) -> tuple[Tensor | int, Tensor]:
        return 0, g + norm_of("") * self.weight_decay if self.weight_decay else g


@dataclass(frozen=True)
class AdamW(Adam):
    """Update weights by Adam with decoupled weight decay, as `torch.optim.AdamW` does.

    Args:
        learning_rate: As in `Adam`, and so are `betas` and `eps`.
        weight_decay: Each update first multiplies the weights by `1 - learning_rate *
            weight_decay`.

    Example:
        >>> g = og.Graph()
        >>> w, adamw = g.weight("w", np.float32([1])), og.train.AdamW(0.1, weight_decay=1)
        >>> step = og.train.save_step(g, "step.onnx", og.sum(100 * w), w, adamw)
        >>> [round(float(loss)) for loss in og.train.Trainer(step).fit([{}] * 2)]
        [100, 80]
    """

    weight_decay: float = 0.01

    def _decayed(self, w: Tensor, g: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        return w * (1 - rate * self.weight_decay), g

    def _decay_bounds(
        self, g: Tensor, rate: Tensor, norm_of: NormOf
    ) -> tuple[Tensor | int, Tensor]:
        return ops.where(rate * self.weight_decay <= 1, ops.zeros_like(rate), math.inf), g


def _sum_of_squares(g: Tensor, dtype: DType, is_exact: bool) -> Tensor:
    if g.ndim < 2 or not is_exact:
        return ops.astype(op("ReduceSumSquare", g, keepdims=0), dtype)
    # Row by row, since ONNX Runtime's float32 sum of millions of terms drifts.
    rows = op("ReduceSumSquare", g, list(range(1, g.ndim)), keepdims=0)
    return ops.sum(ops.astype(rows, dtype))


def joint_norm(tensors: Iterable[Tensor], dtype: DType, is_exact: bool = False) -> Tensor:
    """The Euclidean norm of all their elements. A rough one is quicker."""
    sums = [ops.reshape(_sum_of_squares(tensor, dtype, is_exact), []) for tensor in tensors]
    return ops.sqrt(op("Sum", *sums))
