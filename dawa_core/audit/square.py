"""Square (Andriushchenko et al., 2020), which needs scores but no gradient."""

from dataclasses import dataclass

from pyautoattack.square import SquareAttack
from torch import Tensor

from dawa_core.attacks.autoattack import square_fits
from dawa_core.attacks.base import Attack, option
from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.results import Progress
from dawa_core.backends.model import Model
from dawa_core.core.goal import Goal
from dawa_core.support.devices import CPU, cpu_by_default
from dawa_core.support.random_streams import RandomStream

FULL_QUERIES = 5000


@dataclass(frozen=True, kw_only=True)
class Square(Attack):
    """AutoAttack's own Square, on the folded logits of the tuned model."""

    queries: int = option(FULL_QUERIES, least=0)

    def search(self, job: Job, batch: Batch, progress: Progress) -> Candidates:
        found, model = Candidates.of(batch.originals), job.model.one_draw(self.seed)
        calls = asked = 0
        if not square_fits(batch.originals, self.threat.norm):
            return found
        # The package waits for its device a dozen times a query. On the CPU, only the model does.
        home = CPU if len(batch.labels) <= model.batcher.few else job.device

        def scores(images: Tensor) -> Tensor:
            nonlocal calls, asked
            if not len(images):  # Its very first try has broken them all.
                return images.new_empty(0, model.layout.num_classes)
            if calls % 50 == 0:
                progress(min(calls / self.queries, 1), "Square")
            calls, asked = calls + 1, asked + len(images)
            same = labels[:1].expand(len(images))
            return model.replays.run(_scores, model, images.to(job.device), same).to(home)

        attack = SquareAttack(
            scores,
            norm=self.threat.norm,
            eps=self.threat.eps,
            n_queries=self.queries,
            p_init=0.8,
            seed=self.seed,
            # Its step sizes are scheduled for a full run, and must shrink sooner in a short one.
            resc_schedule=self.queries < FULL_QUERIES,
            device=home,
        )
        with RandomStream("square").active(), cpu_by_default():
            for rows in model.layout.foldable_groups(batch.labels):
                originals, labels, _ = batch.take(rows)
                attacked = attack.perturb(originals.to(home), labels.to(home)).to(job.device)
                found.images[rows] = self.threat.project(attacked, originals)
        found.queries += asked // len(batch.labels)
        return found


def _scores(model: Model, images: Tensor, labels: Tensor) -> Tensor:
    logits = model.ask(images, Goal.of(model.layout, labels)).logits
    return model.layout.fold(logits.nan_to_num(0, 0, 0), labels)  # Square cannot rank NaN.
