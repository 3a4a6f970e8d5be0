"""From a checkpoint, the user's overrides and the evidence to a Detection."""

from dataclasses import replace

from dawa_core.core.layout import Layout
from dawa_core.data.datasets import DataSource
from dawa_core.data.labels import is_numbered
from dawa_core.models.checkpoints.architecture import Variant, count_parameters
from dawa_core.models.checkpoints.candidates import LEAST_PHOTO_SIDE
from dawa_core.models.checkpoints.checkpoint import Checkpoint
from dawa_core.models.checkpoints.detection import Detection, Setting
from dawa_core.models.checkpoints.evidence import (
    ENOUGH_IMAGES,
    Reading,
    gather_evidence,
    string_order,
)
from dawa_core.models.checkpoints.libraries import version_for_small_images
from dawa_core.models.checkpoints.options import (
    CLASS_LISTS,
    NAMED_VALUES,
    NORMALIZATIONS,
    PER_IMAGE,
    SETTINGS,
    Overrides,
    classes_text,
    flag,
)
from dawa_core.models.checkpoints.search import Search
from dawa_core.models.checkpoints.trials import Trial
from dawa_core.models.outputs.inference import OutputsProposal, infer_outputs
from dawa_core.models.outputs.probe import Probe
from dawa_core.models.outputs.weighing import LEAST_IMAGES, best_layout
from dawa_core.support.devices import cpu_by_default

# Nearly every model has the usual value, so a tie does not unseat it.
_RARELY_OTHER = ("activation", "channel_order")
# Shown only where there is something to say.
_OBSCURE = ("stem", "downsampling", "head")
_NO_IMAGES = "There are no labelled images to try it on."
_ALSO_OFFERED = {
    "size": ("28", "32", "64", "224"),
    "crop": ("middle", "none", "0.875"),
    **NAMED_VALUES,
}


def detect(
    checkpoint: Checkpoint, overrides: Overrides, data: DataSource | None, in_full: bool
) -> Detection:
    """`in_full` also gathers evidence that is only for showing."""
    architecture = checkpoint.architecture
    given = overrides.variant(architecture.channels)
    if overrides.architecture is not None:
        given["architecture"] = architecture.name
    evidence = gather_evidence(checkpoint, overrides, data)
    if checkpoint.is_confirmed and not in_full and overrides == Overrides():
        evidence = replace(evidence, images=None)
    fixed = checkpoint.stated.variant | given
    search = Search(checkpoint, evidence, fixed)
    proposal = _propose_layout(search, in_full)
    if proposal and proposal.is_clear and _unseats(proposal.layout, search):
        reading = replace(search.reading, layout=proposal.layout, is_inferred=True)
        search = Search(checkpoint, replace(evidence, readings=[reading]), fixed)

    settings = {
        name: Setting.given(value) if name in given else _setting(search, name)
        for name, value in search.best.items()
        if name not in _OBSCURE or _is_worth_showing(search, name, given)
    }
    if "/" in given.get("normalize", ""):
        mean, std = (half.replace(",", ", ") for half in given["normalize"].split("/"))
        as_read = f"You chose it: mean {mean} and deviation {std}."
        settings["normalize"] = replace(settings["normalize"], evidence=as_read)
    settings["classes"] = _classes(search)
    if outputs := _outputs(search, proposal, is_given=overrides.outputs is not None):
        settings["outputs"] = outputs
    reading, trial = search.reading, search.trial
    detection = Detection(
        name=checkpoint.name,
        architecture=search.best.get("architecture", architecture.name),
        parameters=architecture.hidden_parameters
        or count_parameters(checkpoint.network(search.best)),
        input_shape=checkpoint.shape(search.best),
        class_names=reading.class_names,
        layout=reading.layout,
        declares_layout=evidence.knows_layout or not _is_default(reading.layout),
        settings={
            name: replace(settings[name], choices=_choices(search, name, settings[name].value))
            for name in SETTINGS
            if name in settings
        },
        notes=tuple(checkpoint.stated.notes),
        proposal=proposal,
    )
    if trial is None or (trial.guesses and evidence.is_hunch and evidence.knows_classes):
        return detection
    return replace(
        detection,
        clean_accuracy=trial.accuracy,
        images=len(trial.labels),
        measured_on=_data_name(search),
        guesses=_guesses(search),
        warning=_warning(search, trial, fixed),
    )


def _propose_layout(search: Search, in_full: bool) -> OutputsProposal | None:
    """Attack some images, which is dear, if the clean ones leave doubt or it is to be shown."""
    layout, trial = search.reading.layout, search.trial
    if trial is None or len(trial.labels) < LEAST_IMAGES:
        return None
    is_shown = layout.has_sink and (
        in_full or (layout.rejects and not search.evidence.knows_layout)
    )
    logits = trial.logits.nan_to_num(0, 0)
    with cpu_by_default():
        likeliest = best_layout(Probe(trial.labels, logits, logits), layout.num_classes)
    if not is_shown and not _unseats(likeliest, search):
        return None
    data = search.sample(max(ENOUGH_IMAGES, min(len(trial.labels), search.affordable_images // 4)))
    network = search.checkpoint.network(search.best)
    return infer_outputs(network, data.images(), data.labels, layout.num_classes)


def _unseats(layout: Layout, search: Search) -> bool:
    """Whether a layout that was fitted to the images should take the place of the reading's."""
    own, trial = search.reading.layout, search.trial
    if layout == own or search.evidence.knows_layout or trial is None:
        return False
    # The fitting weighs the usual layouts itself, but does not know ImageFolder's order.
    is_usual = _is_default(own) or bool(own.rejects)
    return is_usual or replace(trial, layout=layout).is_clearly_more_accurate(trial)


def _warning(search: Search, trial: Trial, fixed: Variant) -> str | None:
    result = f"{search.checkpoint.name} gets {trial.accuracy:.0%} of {_data_name(search)} right"
    if "normalize" in fixed and search.doubts_normalization():
        rest = {name: value for name, value in fixed.items() if name != "normalize"}
        free = Search(search.checkpoint, search.evidence, rest)
        if free.trial and free.trial.is_clearly_more_accurate(trial):
            other = f"{free.trial.accuracy:.0%} with --normalize {free.best['normalize']}"
            return f"{result}, and {other}, which also fits its batch norms far better."
    if _guesses(search):
        return f"{result}, which may be guessing. Check --normalize, --size and --classes."
    return None


def _is_worth_showing(search: Search, name: str, given: Variant) -> bool:
    usual = search.checkpoint.architecture.choices[name]
    has_choice = len(usual if name != "stem" else search.candidates[name]) > 1
    return name in given or has_choice or search.best[name] != usual[0]


def _choices(search: Search, name: str, value: str) -> tuple[str, ...]:
    architecture = search.checkpoint.architecture
    width, offered = architecture.outputs, [*architecture.choices.get(name, ())]
    if name == "normalize":
        channels = (1, architecture.channels)
        offered = [each for each, (mean, _) in NORMALIZATIONS.items() if len(mean) in channels]
        offered.append(PER_IMAGE)
    elif name == "classes":
        layout = search.reading.layout
        others = [] if layout.rejects else [width, *[width // 2] * (width % 2 == 0)]
        counts = [layout.num_classes, *others]
        offered = [each for each, count in CLASS_LISTS.items() if count in counts]
        offered += [str(count) for count in counts if count >= 2]
    elif name == "architecture" and (small := version_for_small_images(value)):
        offered.append(small)
    elif name == "outputs":
        offered = [str(reading.layout) for reading in _readings_of_these_classes(search)]
    elif name != "shortcut":
        offered += _ALSO_OFFERED.get(name, ())
    return tuple(dict.fromkeys([value, *offered]))


def _setting(search: Search, name: str) -> Setting:
    checkpoint, value, trial = search.checkpoint, search.best[name], search.trial
    if name in checkpoint.stated.variant:
        is_doubted = name == "normalize" and _guesses(search) and not search.evidence.is_hunch
        if is_doubted and not checkpoint.is_confirmed:
            return Setting(value, _doubt(search), needs_confirmation=True)
        return Setting(value, f"{checkpoint.stated.sources[name]} states it.")
    others = [each for each in search.candidates[name] if each != value]
    if name == "head":
        unseen = "Its last layer has no bias, so it may be normalized, which images cannot show."
        return Setting(value, unseen, needs_confirmation=True)
    small = version_for_small_images(value) if name == "architecture" else None
    if small and _has_small_images(search):
        other = f"RobustBench's version for CIFAR has the same keys: --architecture {small}."
        return Setting(value, other, needs_confirmation=True)
    if not others and name not in ("normalize", "size", "architecture"):
        return Setting(value, "The usual one for these weights and data.")
    if trial is None or trial.guesses:
        if name in _RARELY_OTHER:
            return Setting(value, "Assumed, as the usual one.")
        if name == "architecture" and not others:
            return Setting(value, "Known by its keys.")
        keys = f" Its keys also fit {flag(name)} {' or '.join(others)}."
        is_hidden = name in ("architecture", "downsampling")
        return Setting(value, _doubt(search) + keys * is_hidden, needs_confirmation=True)
    result = f"{trial.score} right on {_data_name(search)}"
    if name in ("normalize", "architecture") and trial.misfits:
        misfit = "but its batch norms saw other inputs in training than any known choice gives"
        return Setting(value, f"It gets {result}, {misfit}.", needs_confirmation=True)
    if name == "architecture" and _may_be_adapted(search):
        adapted = "but a version with smaller strides for small images would have the same keys"
        return Setting(value, f"It gets {result}, {adapted}.", needs_confirmation=True)
    is_usual = name in _RARELY_OTHER and value == search.candidates[name][0]
    if rivals := search.rivals(name, only_better_looking=is_usual):
        choice = f"{name.replace('_', ' ')} {value} from {' or '.join(rivals)}"
        thin = f"The images of {_data_name(search)} cannot tell {choice}."
        return Setting(value, thin, needs_confirmation=True)
    if is_usual:
        return Setting(value, "The usual one, and the images do not speak against it.")
    if not others and name == "architecture":
        return Setting(value, f"Known by its keys, with {result}.")
    if not others and name != "normalize":
        return Setting(value, f"The usual one for these weights and data, with {result}.")
    return Setting(value, f"Of those tried, it fits labels and batch norms best: {result}.")


def _may_be_adapted(search: Search) -> bool:
    native = search.evidence.native_size()
    is_small = native is not None and max(native) < LEAST_PHOTO_SIDE
    return is_small and search.checkpoint.architecture.has_strided_stem


def _has_small_images(search: Search) -> bool:
    side = max(search.checkpoint.shape(search.best)[1:])
    return side < LEAST_PHOTO_SIDE or _may_be_adapted(search)


def _classes(search: Search) -> Setting:
    reading, trial, evidence = search.reading, search.trial, search.evidence
    value, layout = classes_text(reading.class_names), reading.layout
    if evidence.knows_classes:
        return Setting(value, reading.reason)
    if trial is None:
        return Setting(value, reading.reason, needs_confirmation=True)
    if trial.guesses:
        return Setting(value, _doubt(search), needs_confirmation=True)
    # Labels without names may be only some of the classes, and the gallery's may be.
    may_have_more = evidence.is_hunch or is_numbered(reading.class_names)
    lacks_twins = layout.has_dummies and not evidence.knows_layout and not trial.has_twins
    others = [each for each in evidence.readings if each.class_names != reading.class_names]
    if (may_have_more and lacks_twins) or any(_is_close(search, each) for each in others):
        either = f"Its {layout.width} outputs can be read in more than one way, as with dummies."
        return Setting(value, either, needs_confirmation=True)
    return Setting(value, f"{reading.reason.removesuffix('.')}; it gets {trial.score} right.")


def _outputs(search: Search, proposal: OutputsProposal | None, is_given: bool) -> Setting | None:
    """None if each output is plainly its class."""
    layout, trial = search.reading.layout, search.trial
    value, count = str(layout), layout.num_classes
    if search.evidence.knows_layout:
        return Setting.given(value) if is_given else Setting(value, "The file states it.")
    shown = f" {proposal.evidence}" if proposal and proposal.layout == layout else ""
    if search.reading.is_inferred:
        unusual = f"The images of {_data_name(search)} show other outputs than the usual ones."
        return Setting(value, unusual + shown, needs_confirmation=True)
    if _is_default(layout):
        dummies = f"Outputs {count}..{layout.width - 1} are taken for the classes' dummies."
        return Setting(value, dummies + shown) if layout.has_dummies else None
    if layout.rejects:
        reject = (
            f"It has {layout.width} outputs for {count} classes, so output {layout.rejects[0]} "
            "is taken to reject the input."
        )
        return Setting(value, reject + shown, needs_confirmation=True)
    assert trial is not None and layout == string_order(count, layout.width)
    usual = _readings_of_these_classes(search)[0]
    reason = (
        f"In ImageFolder's order of numbered classes, 0, 1, 10, ..., it gets {trial.score} right, "
        f"and in the order of the numbers {search.trials[usual].right}."
    )
    return Setting(value, reason, needs_confirmation=_is_close(search, usual))


def _readings_of_these_classes(search: Search) -> list[Reading]:
    names = search.reading.class_names
    return [each for each in search.evidence.readings if each.class_names == names]


def _is_close(search: Search, other: Reading) -> bool:
    return not search.trials[search.reading].is_clearly_more_accurate(search.trials[other])


def _is_default(layout: Layout) -> bool:
    return layout in (Layout.plain(layout.num_classes), Layout.with_dummies(layout.num_classes))


def _guesses(search: Search) -> bool:
    trial = search.trial
    return trial is not None and trial.guesses and len(trial.labels) >= ENOUGH_IMAGES


def _doubt(search: Search) -> str:
    if search.trial is None:
        return _NO_IMAGES
    return f"It gets {search.trial.score} right on {_data_name(search)}, which may be guessing."


def _data_name(search: Search) -> str:
    return search.evidence.images.name if search.evidence.images else ""
