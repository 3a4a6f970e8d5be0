"""dawa train"""

from pathlib import Path
from typing import Annotated

from typer import Option

from dawa_core.cli.common import Data, Device, progress_bar, say
from dawa_core.data.datasets import load_dataset
from dawa_core.models.architectures import ARCHITECTURES
from dawa_core.support.devices import describe_device
from dawa_core.training.objectives import METHODS
from dawa_core.training.recipes import TrainingSettings
from dawa_core.training.trainer import MAX_VALIDATION_IMAGES, Trainer


def train(
    method: Annotated[str, Option(help=f"One of {', '.join(METHODS)}.")],
    data: Data,
    out: Annotated[Path, Option(help="The .safetensors file to write.")],
    recipe: Annotated[
        str, Option(help="quick (minutes on a CPU), or paper-short or paper (for a GPU).")
    ] = "quick",
    architecture: Annotated[str | None, Option(help=f"One of {', '.join(ARCHITECTURES)}.")] = None,
    epochs: Annotated[int | None, Option(help="Epochs of the first phase.")] = None,
    dummy_epochs: Annotated[int | None, Option(help="Epochs of the sink phase.")] = None,
    dummy_rate: Annotated[float | None, Option(help="Learning rate of the sink phase.")] = None,
    start_from: Annotated[
        Path | None, Option(help="A model of the same method with no sink, as the first phase.")
    ] = None,
    validate_on: Annotated[
        str | None,
        Option(
            help="A data set to report on after each epoch, on up to 1,000 images. All of --data "
            "is then trained on, and the epoch that is best under attack (in the sink phase, if "
            "there is one) is also saved, as NAME.best.safetensors."
        ),
    ] = None,
    seed: int = 0,
    device: Device = None,
) -> None:
    """Train a defense. After a kill, the same command resumes from the last whole epoch."""
    settings = TrainingSettings(
        method, recipe, architecture, epochs, dummy_epochs, dummy_rate, start_from, seed
    )
    images, validation = load_dataset(data, train=True), None
    if validate_on is not None:
        validation = load_dataset(
            validate_on,
            class_names=images.class_names,
            shape=images.pixels.shape[1:],
            limit=MAX_VALIDATION_IMAGES,
        )
    trainer = Trainer(settings, images, out, device, validation)
    total, finished = len(trainer.epochs), len(trainer.state.history)
    say(
        f"Training {method} on {len(trainer.training):,} images "
        f"({describe_device(trainer.device)})."
    )
    if finished:
        say(f"Resuming after epoch {finished}.")
    with progress_bar() as advance_to:
        for progress in trainer.run():
            advance_to(progress.done, method)
            if report := progress.epoch_report:
                say(f"Epoch {report['epoch']}/{total}: {_describe(report, trainer)}")
    if trainer.best_out:
        say(f"The best epoch is in {trainer.best_out}.")
    print(out)


def _describe(report: dict[str, float], trainer: Trainer) -> str:
    layout, images = trainer.layout, "validation" if trainer.validates_on_unseen else "training"
    clean, attacked = f"{report['clean']:.1%} clean", f"{report['attacked']:.1%} attacked"
    if layout.rejects:
        clean += f" ({report['clean_rejected']:.1%} rejected)"
        attacked += f" ({report['in_sink']:.1%} rejected)"
    elif layout.has_sink:
        attacked += f" ({report['in_sink']:.1%} in the sink)"
    return f"loss {report['loss']:.3f}, {images} {clean}, {attacked}"
