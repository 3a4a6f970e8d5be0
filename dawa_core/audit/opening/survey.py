"""Which layers of a model give its logits, found by changing their scores and seeing the effect."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dawa_core.audit.opening.marks import Layer, Rows
from dawa_core.audit.opening.view import Core, Head, by_image, watch
from dawa_core.core.calling import SafeCall
from dawa_core.core.layout import REJECT, Layout
from dawa_core.support.batching import Batcher
from dawa_core.support.hashes import seeded_generator
from dawa_core.support.random_streams import RandomStream

_WIDEST = 2048
_MOST_CORES = 3
_BALLOTS = 16
_MOST_HEADS_TO_TEST = 12


@dataclass
class Survey:
    """The probe is a few images that all differ, on the device of the model."""

    model: SafeCall
    layout: Layout
    probe: Tensor

    def __post_init__(self) -> None:
        with RandomStream("survey").active():
            self.shadow, self.answer = watch(self.model, self.probe)

    @cached_property
    def _scores(self) -> dict[Layer, Tensor]:
        calls = defaultdict(list)
        for readout in self.shadow.readouts:
            calls[readout.layer].append(readout.scores.detach().float())
        same_width = {k: v for k, v in calls.items() if len({x.shape[1] for x in v}) == 1}
        scores = {layer: torch.cat(parts) for layer, parts in same_width.items()}
        return {layer: x for layer, x in scores.items() if len(x) % len(self.probe) == 0}

    def gives_logits_untouched(self) -> bool:
        """Whether the answer is the very scores of the last layer."""
        last = self.shadow.readouts[-1:]
        return any(
            len(self._scores.get(readout.layer, ())) == len(self.probe)
            and torch.equal(readout.scores.float(), self.answer.float())
            and len(set(self.shadow.steps[readout.step + 1 :]) - {"to", "float", "flatten"}) == 0
            for readout in last
        )

    @cached_property
    def cores(self) -> list[Core]:
        """The last layers, together. Then any earlier one that may give logits too."""
        classes, groups, earlier = self.layout.num_classes, defaultdict(list), []
        for layer, scores in self._scores.items():
            width = scores.shape[1]
            if layer not in self.shadow.fed_on and classes <= width <= _WIDEST:
                groups[width].append(self._head(layer))
            elif width in (classes, 2 * classes, self.layout.width):
                earlier.append([self._head(layer)])
        found = (self._core(tuple(heads)) for heads in [*groups.values(), *earlier[-_MOST_CORES:]])
        cores = [core for core in found if core][:_MOST_CORES]
        if (neighbours := self.shadow.comparisons.neighbours) is not None:
            if neighbours.shape[1] == classes:
                cores.append(Core((), tuple(range(classes)), Layout.plain(classes)))
        elif self.shadow.comparisons.has_steps and not cores:
            cores.append(Core((), tuple(range(self.layout.width)), self.layout))
        return cores

    def has_a_say(self, head: Head) -> bool:
        return any(head in core.heads for core in self.cores)

    def voters(self) -> Iterator[Core]:
        """Each last layer that may name a class, alone. Others may outvote any test of it."""
        classes = self.layout.num_classes
        for layer, scores in self._scores.items():
            head, width = self._head(layer), scores.shape[1]
            if known := next((core for core in self.cores if head in core.heads), None):
                yield replace(known, heads=(head,))
            elif layer not in self.shadow.fed_on and width in (classes, classes + 1, 2 * classes):
                layout = Layout.default(classes, width - width % classes)
                yield Core((head,), tuple(range(layout.width)), layout)

    def _head(self, layer: Layer) -> Head:
        scores, count = self._scores[layer], len(self.probe)
        orders = (Rows(len(scores) // count, interleaved) for interleaved in (False, True))
        # Calls on one image agree better than calls on different ones.
        return Head(
            layer, min(orders, key=lambda x: float(by_image(scores, count, x).var(1, False).sum()))
        )

    def _core(self, heads: tuple[Head, ...]) -> Core | None:
        scores = self._scores[heads[0].layer]
        width = scores.shape[1]
        if len(heads) == 1 and torch.equal(scores, self.answer.float()):
            return Core(heads, tuple(range(width)), self.layout)
        for sign in (1, -1):
            meanings = dict(self._meanings(heads, width, sign))
            if set(meanings.values()) >= set(range(self.layout.num_classes)):
                outputs = tuple(None if x == REJECT else x for x in meanings.values())
                return self._without_decoys(Core(heads, tuple(meanings), Layout(outputs), sign))
        return None

    def _meanings(
        self, heads: tuple[Head, ...], width: int, sign: int
    ) -> Iterator[tuple[int, int]]:
        """Raise each output in turn. If the model ignores it, the second highest shows through."""
        raised, ramp = torch.eye(width, device="cpu"), torch.linspace(0, 0.1, width, device="cpu")
        first, second = (
            self._answers(dict.fromkeys(heads, sign * (raised + below))).tolist()
            for below in (ramp, ramp.flip(0))
        )
        return ((output, a) for output, a in enumerate(first) if a == second[output])

    def _without_decoys(self, core: Core) -> Core:
        """Each head votes for one of two classes. One whose vote never matters is no core."""
        if not 1 < len(core.heads) <= _MOST_HEADS_TO_TEST:
            return core
        width = self._scores[core.heads[0].layer].shape[1]
        two = [core.columns[outputs[0]] for outputs in core.layout.outputs_by_class[:2]]
        ballots = core.sign * torch.eye(width, device="cpu")[two]
        generator, shape = seeded_generator("ballots"), (len(core.heads), _BALLOTS)
        votes = torch.randint(2, shape, generator=generator, device="cpu")
        cast = dict(zip(core.heads, votes, strict=True))

        def outcome(turned: Head | None) -> Tensor:
            return self._answers({h: ballots[1 - v if h == turned else v] for h, v in cast.items()})

        usual = outcome(None)
        heads = tuple(head for head in core.heads if not torch.equal(outcome(head), usual))
        return replace(core, heads=heads or core.heads)

    def _answers(self, wanted: dict[Head, Tensor]) -> Tensor:
        """The model's classes when its heads give these scores, scaled to drown any bias."""
        size = 4 * max(float(self._scores[head.layer].nan_to_num().abs().max()) for head in wanted)
        by_layer = {head.layer: head for head in wanted}

        def ask(part: slice) -> Tensor:
            count, done = len(next(iter(wanted.values()))[part]), dict.fromkeys(by_layer, 0)

            def overwrite(layer: Layer, scores: Tensor) -> Tensor:
                if (head := by_layer.get(layer)) is None:
                    return scores
                rows = head.rows.images(done[layer], len(scores), count, torch.device("cpu"))
                done[layer] += len(scores)
                return (max(size, 1) * wanted[head][part][rows]).to(scores)

            images = self.probe[torch.arange(count, device=self.probe.device) % len(self.probe)]
            with RandomStream("survey").active():
                answer = watch(self.model, images, overwrite=overwrite)[1]
            return self.layout.predict(answer).cpu()

        count = len(next(iter(wanted.values())))
        return torch.cat(Batcher(self.probe, self.probe.device).map(ask, count))
