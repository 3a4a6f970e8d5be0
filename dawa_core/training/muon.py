"""Muon (Jordan et al., 2024) for convolutions, with SGD for the other parameters.

torch.optim.Muon takes only matrices and computes in bfloat16, which most CPUs emulate slowly.
"""

from typing import Any

import torch
from torch import Tensor, nn

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Push every singular value towards 1."""
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


class Muon(torch.optim.Optimizer):
    """Nesterov momentum everywhere; the steps of convolutions are then orthogonalised."""

    MOMENTUM = 0.9
    KERNEL_DECAY = 0.03
    OTHER_DECAY = 5e-4
    # Plain steps need a larger rate than orthogonal ones. This includes 1 / (1 - momentum).
    OTHER_RATE_FACTOR = 70.0

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network.parameters(), {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            velocity.lerp_(weight.grad, 1 - self.MOMENTUM)
            update = weight.grad.lerp(velocity, self.MOMENTUM)
            if weight.ndim == 4:
                update = _orthogonalise(update.flatten(1)).view(weight.shape)
                update = update + self.KERNEL_DECAY * weight
            else:
                update = self.OTHER_RATE_FACTOR * (update + self.OTHER_DECAY * weight)
            weight.sub_(update, alpha=group["lr"])
