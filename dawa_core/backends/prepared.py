"""A defense made ready for attacks on one device: prepared once, and frozen from then on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from dawa_core.backends.model import BFLOAT16_ROUNDING, FLOAT16_ROUNDING, Model, TorchModel
from dawa_core.backends.placement import place
from dawa_core.backends.probing import Behaviour, behaviour
from dawa_core.backends.replays import NEVER, Replays
from dawa_core.backends.tuning import in_bfloat16, in_float16, sped_up
from dawa_core.backends.wrappers import EOT_DRAWS, Averaged, Confirmed, with_surrogate
from dawa_core.core.calling import Forward, SafeCall
from dawa_core.core.defense import Defense
from dawa_core.core.layout import Layout
from dawa_core.support.batching import Batcher
from dawa_core.support.devices import CPU
from dawa_core.support.errors import DawaError
from dawa_core.support.graphs import graphs_are_on

PROBE_IMAGES = 4


@dataclass(frozen=True, eq=False)
class Network:
    """One module on the device. Each faster form of it is made when it is first wanted."""

    plain: SafeCall
    layout: Layout
    probe: Tensor

    @cached_property
    def behaviour(self) -> Behaviour:
        return behaviour(self.plain, self.probe)

    @cached_property
    def exact(self) -> SafeCall:
        return sped_up(self.plain, self.probe, self.behaviour)

    @cached_property
    def rough(self) -> SafeCall | None:
        halved = in_bfloat16 if self.probe.is_cpu else in_float16
        return halved(self.exact, self.probe, self.behaviour)

    def inside(
        self, wrap: Callable[[nn.Module], nn.Module], layout: Layout | None = None
    ) -> "Network":
        """Another network, made by putting a module around this one's."""
        wrapped = replace(self.plain, module=wrap(self.plain.module))
        return Network(wrapped, layout or self.layout, self.probe)


@dataclass(frozen=True, eq=False)
class Prepared:
    """All that an attack may ask of a defense."""

    real: Network
    """Its answers decide what is broken."""
    smooth: Network | None
    """An easier output to aim at."""
    surrogate: Network | None
    """A stand-in whose gradient to follow."""
    batcher: Batcher
    randomized: bool
    draws_by_row: bool = False
    """A randomized model was seen to share no draw among the rows of a batch."""
    own_draws: int = 1
    """The draws that one pass of `smooth` averages by itself."""

    @property
    def device(self) -> torch.device:
        """The one that really computes."""
        return self.real.plain.device

    @property
    def no_gradient(self) -> str | None:
        """Why the real network has no gradient, if it has none."""
        return self.real.behaviour.no_gradient

    def copy_for_referee(self, untouched: SafeCall) -> SafeCall | None:
        """The plain copy on an accelerator, if its logits show which of its answers are close.

        Those of a model that draws, or that only votes, do not. Nor can a batch be asked in part.
        """
        if untouched.depends_on_batch:
            return None
        if self.device in (CPU, untouched.device) or self.randomized or untouched.has_drawn:
            return None
        return self.real.plain if self.real.behaviour.gradient_flows else None

    def one_draw(self, seed: int) -> Model:
        """What the defense really answers to one query."""
        forward, replays = self.real.exact.seeded("attack", seed), self._replays(self.real)
        return TorchModel(forward, self.real.layout, self.batcher, replays=replays)

    def real_model(self, seed: int, eot: int | None = None) -> Model:
        """What the defense really answers. `eot` is the draws to average, if it is randomized."""
        return self._averaged(self.one_draw(seed), eot)

    def guide(
        self, seed: int, eot: int | None = None, smooth: bool = True, rough: bool = False
    ) -> Model:
        """The model whose gradient an attack follows. `rough` allows half precision."""
        aimed_at = self._aimed_at(smooth)
        if cause := (self.surrogate or aimed_at).behaviour.no_gradient:
            raise DawaError(
                f"The model has no gradient. {cause} Use run_audit, see_through or attack='rays', "
                "or give the Defense a surrogate."
            )
        forward: Forward = aimed_at.exact.seeded("attack", seed)
        if self.surrogate:
            forward = with_surrogate(forward, self.surrogate.exact.seeded("surrogate", seed))
        replays = self._replays(aimed_at, self.surrogate or aimed_at)
        model = TorchModel(forward, aimed_at.layout, self.batcher, replays=replays)
        if rough and not self.surrogate and aimed_at.rough:
            rounding = BFLOAT16_ROUNDING if self.device == CPU else FLOAT16_ROUNDING
            model = replace(model, forward=aimed_at.rough.seeded("rough", seed), rounding=rounding)
        if aimed_at is self.real:
            return self._averaged(model, eot)
        passes = math.ceil((eot or EOT_DRAWS) / self.own_draws)
        return Confirmed(self._averaged(model, passes), self.real_model(seed, eot))

    def has_float16(self, smooth: bool = True) -> bool:
        """Whether the rough guide is a float16 twin, which only an accelerator has."""
        return self.device != CPU and not self.surrogate and bool(self._aimed_at(smooth).rough)

    def _aimed_at(self, smooth: bool) -> Network:
        return self.smooth if smooth and self.smooth else self.real

    def _replays(self, *networks: Network) -> Replays:
        """A graph would repeat one draw, and it needs weights that nobody else can replace."""
        if self.randomized or not graphs_are_on(self.device):
            return NEVER
        calls = [network.exact for network in networks]
        if any(call.draws or call.outsiders or not call.private for call in calls):
            return NEVER
        return Replays(most_images=self.batcher.size // 4)  # More keep the card busy anyway.

    def _averaged(self, model: Model, eot: int | None) -> Model:
        return Averaged(model, eot or EOT_DRAWS, self.draws_by_row) if self.randomized else model


def prepare(defense: Defense, probe: Tensor, device: torch.device, randomized: bool) -> Prepared:
    """On the device if the model can run there. `probe` is a few of the images."""
    placed = place(defense.call(probe), probe, device)
    probe = probe.to(placed.device)

    smooth = surrogate = None
    if defense.smooth is not None:
        call = place(SafeCall.of(defense.smooth, probe), probe, placed.device)
        layout, width = defense.layout, call.seeded("width")(probe[:1]).shape[1]
        if width != layout.width:  # It may show a block of dummies that the defense folds away.
            layout = Layout.default(layout.num_classes, width)
        smooth = Network(call, layout, probe)
    if defense.surrogate is not None:
        call = place(SafeCall.of(defense.surrogate, probe), probe, placed.device)
        surrogate = Network(call, defense.layout, probe)
    real = Network(placed, defense.layout, probe)
    return Prepared(real, smooth, surrogate, Batcher(probe, placed.device), randomized)
