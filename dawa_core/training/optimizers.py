"""SGD and Muon, with the rate as a tensor, so that a replayed step can follow a schedule.

torch.optim.SGD would wait for the device to read that rate. torch.optim.Muon takes only matrices
and computes in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Optimizer(torch.optim.Optimizer):
    """Keeps a velocity for each weight, in place."""

    def __init__(self, network: nn.Module) -> None:
        self.weights: list[Tensor] = list(network.parameters())
        super().__init__(self.weights, {})
        for weight in self.weights:
            self.state[weight]["velocity"] = torch.zeros_like(weight)

    @torch.no_grad()
    def descend(self, gradients: Sequence[Tensor], rate: Tensor) -> None:
        velocities = [self.state[weight]["velocity"] for weight in self.weights]
        updates = self._updates(list(gradients), velocities)
        if rate.is_cpu:  # Fused, which rounds once less.
            torch._foreach_sub_(self.weights, updates, alpha=rate.item())
        else:
            torch._foreach_sub_(self.weights, torch._foreach_mul(updates, rate))

    def _updates(self, gradients: list[Tensor], velocities: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError


class Sgd(Optimizer):
    MOMENTUM = 0.9
    DECAY = 5e-4

    def _updates(self, gradients: list[Tensor], velocities: list[Tensor]) -> list[Tensor]:
        decayed = torch._foreach_add(gradients, self.weights, alpha=self.DECAY)
        torch._foreach_mul_(velocities, self.MOMENTUM)
        torch._foreach_add_(velocities, decayed)
        return velocities


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Push every singular value towards 1."""
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


class Muon(Optimizer):
    """Nesterov momentum, with the steps of convolutions orthogonalised (Jordan et al., 2024)."""

    MOMENTUM = 0.9
    KERNEL_DECAY = 0.03
    OTHER_DECAY = 5e-4
    # Plain steps need a larger rate than orthogonal ones. This includes 1 / (1 - momentum).
    OTHER_RATE_FACTOR = 70.0

    def _updates(self, gradients: list[Tensor], velocities: list[Tensor]) -> list[Tensor]:
        updates = []
        for weight, gradient, velocity in zip(self.weights, gradients, velocities, strict=True):
            velocity.lerp_(gradient, 1 - self.MOMENTUM)
            update = gradient.lerp(velocity, self.MOMENTUM)
            if weight.ndim == 4:
                update = _orthogonalise(update.flatten(1)).view(weight.shape)
                updates.append(update + self.KERNEL_DECAY * weight)
            else:
                updates.append(self.OTHER_RATE_FACTOR * (update + self.OTHER_DECAY * weight))
        return updates
