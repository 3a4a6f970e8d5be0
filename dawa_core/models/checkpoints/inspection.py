"""From a checkpoint, the user's overrides and the evidence to a Detection."""

from dataclasses import replace

from dawa_core.core.layout import Layout
from dawa_core.data.datasets import DataSource
from dawa_core.models.checkpoints.architecture import Variant, count_parameters
from dawa_core.models.checkpoints.checkpoint import Checkpoint
from dawa_core.models.checkpoints.choices import LEAST_PHOTO_SIDE, normalizations_for
from dawa_core.models.checkpoints.classes import Meaning, is_default
from dawa_core.models.checkpoints.crops import MIDDLE, WHOLE
from dawa_core.models.checkpoints.detection import Detection, Setting
from dawa_core.models.checkpoints.evidence import ENOUGH_IMAGES, gather_evidence
from dawa_core.models.checkpoints.libraries import version_for_small_images
from dawa_core.models.checkpoints.options import (
    CLASS_LISTS,
    NAMED_VALUES,
    NORMALIZATIONS,
    PER_IMAGE,
    SETTINGS,
    Overrides,
    as_read,
    flag,
)
from dawa_core.models.checkpoints.search import Search
from dawa_core.models.checkpoints.trials import MAX_DRIFT
from dawa_core.models.outputs.inference import shift_in_words
from dawa_core.models.outputs.table import WeighedReading

# Nearly every model has the usual value, so a tie does not unseat it.
_RARELY_OTHER = ("activation", "channel_order")
# Shown only where there is something to say.
_OBSCURE = ("stem", "downsampling", "head")
_ALSO_OFFERED = {"size": ("28", "32", "64", "224"), "crop": (MIDDLE, WHOLE, "0.875")}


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
    meaning = Meaning(search, in_full)
    layout = meaning.layout

    settings = {"classes": meaning.classes()}
    for name, value in search.best.items():
        if name in given:
            settings[name] = Setting.given(value, as_read(name, value))
        elif name not in _OBSCURE or search.choices[name] != architecture.choices[name][:1]:
            settings[name] = _setting(search, name)
    if outputs := meaning.outputs():
        settings["outputs"] = outputs if overrides.outputs is None else Setting.given(outputs.value)
    detection = Detection(
        name=checkpoint.name,
        architecture=search.best.get("architecture", architecture.name),
        parameters=architecture.hidden_parameters
        or count_parameters(checkpoint.network(search.best)),
        input_shape=checkpoint.shape(search.best),
        class_names=tuple(meaning.class_names),
        layout=layout,
        declares_layout=isinstance(evidence.known, Layout) or not is_default(layout),
        settings={n: _with_choices(search, n, settings[n]) for n in SETTINGS if n in settings},
        notes=tuple(checkpoint.stated.notes),
        proposal=meaning.proposal,
    )
    if not search.table or (search.doubt and evidence.is_hunch and evidence.knows_names):
        return detection
    row = WeighedReading(meaning.reading, search.table.best.responses)
    return replace(
        detection,
        clean_accuracy=row.accuracy,
        images=len(row.labels),
        measured_on=search.data_name,
        guesses=_guesses(search),
        warning=_warning(search, search.table.best, fixed),
    )


def _warning(search: Search, row: WeighedReading, fixed: Variant) -> str | None:
    result = f"{search.checkpoint.name} gets {row.accuracy:.0%} of {search.data_name} right"
    own, others = fixed.get("normalize"), normalizations_for(search.checkpoint, search.evidence)
    if own and own not in search.plausible((own, *others)):
        rest = {name: value for name, value in fixed.items() if name != "normalize"}
        free = Search(search.checkpoint, search.evidence, rest)
        if free.table and free.table.best.is_far_ahead_of(row):
            other = f"{free.table.best.accuracy:.0%} with --normalize {free.best['normalize']}"
            return f"{result}, and {other}, which also fits its batch norms far better."
    if _guesses(search):
        return f"{result}, which may be guessing. Check --normalize, --size and --classes."
    return shift_in_words(row) if row.reading.shift and search.evidence.knows_names else None


def _with_choices(search: Search, name: str, setting: Setting) -> Setting:
    architecture = search.checkpoint.architecture
    width, offered = architecture.outputs, [*architecture.choices.get(name, ())]
    if name == "normalize":
        channels = (1, architecture.channels)
        offered = [each for each, (mean, _) in NORMALIZATIONS.items() if len(mean) in channels]
        offered.append(PER_IMAGE)
    elif name == "classes":
        offered = [each for each, n in CLASS_LISTS.items() if width in (n, n + 1, 2 * n)]
        offered += [f"{count:g}" for count in (width, width / 2) if count >= 2 and count % 1 == 0]
    elif name == "outputs":
        count = Layout.of(setting.value).num_classes
        offered = [str(r.layout) for r in search.evidence.readings if r.layout.num_classes == count]
    elif name == "architecture" and (small := version_for_small_images(setting.value)):
        offered.append(small)
    elif name != "shortcut":
        offered += (NAMED_VALUES | _ALSO_OFFERED).get(name, ())
    return replace(setting, choices=tuple(dict.fromkeys([setting.value, *offered])))


def _setting(search: Search, name: str) -> Setting:
    checkpoint, value, doubt = search.checkpoint, search.best[name], search.doubt
    if name in checkpoint.stated.variant:
        is_trusted = checkpoint.is_confirmed or search.evidence.is_hunch
        if doubt and name == "normalize" and _guesses(search) and not is_trusted:
            return Setting(value, doubt, needs_confirmation=True)
        return Setting(value, f"{checkpoint.stated.sources[name]} states it.")
    others = [each for each in search.choices[name] if each != value]
    if name == "head":
        unseen = "Its last layer has no bias, so it may be normalized, which images cannot show."
        return Setting(value, unseen, needs_confirmation=True)
    small = version_for_small_images(value) if name == "architecture" else None
    if small and (max(checkpoint.shape(search.best)) < LEAST_PHOTO_SIDE or _may_be_adapted(search)):
        other = f"RobustBench's version for CIFAR has the same keys: --architecture {small}."
        return Setting(value, other, needs_confirmation=True)
    only = "Known by its keys" if name == "architecture" else "The usual one for such weights"
    if not others and name not in ("normalize", "size") and (doubt or name != "architecture"):
        return Setting(value, f"{only}.")
    if doubt:
        if name in _RARELY_OTHER:
            return Setting(value, "Assumed, as the usual one.")
        if name in ("architecture", "downsampling"):
            doubt += f" Its keys also fit {flag(name)} {' or '.join(others)}."
        return Setting(value, doubt, needs_confirmation=True)
    assert search.table is not None
    result = f"{search.table.best.score} right on {search.data_name}"
    if name in ("normalize", "architecture") and search.trial(search.best).drift > MAX_DRIFT:
        misfit = "but its batch norms saw other inputs in training than any known choice gives"
        return Setting(value, f"It gets {result}, {misfit}.", needs_confirmation=True)
    if name == "architecture" and _may_be_adapted(search):
        adapted = "but a version with smaller strides for small images would have the same keys"
        return Setting(value, f"It gets {result}, {adapted}.", needs_confirmation=True)
    is_usual = name in _RARELY_OTHER and value == search.choices[name][0]
    if rivals := search.rivals(name, only_better_looking=is_usual):
        choice = f"{name.replace('_', ' ')} {value} from {' or '.join(rivals)}"
        thin = f"The images of {search.data_name} cannot tell {choice}."
        return Setting(value, thin, needs_confirmation=True)
    if is_usual:
        return Setting(value, "The usual one, and the images do not speak against it.")
    if not others and name != "normalize":
        return Setting(value, f"{only}, with {result}.")
    return Setting(value, f"Of those tried, it fits labels and batch norms best: {result}.")


def _may_be_adapted(search: Search) -> bool:
    largest = max(map(max, search.evidence.native_sizes), default=LEAST_PHOTO_SIDE)
    return largest < LEAST_PHOTO_SIDE and search.checkpoint.architecture.has_strided_stem


def _guesses(search: Search) -> bool:
    row = search.table.best if search.table else None
    return row is not None and row.guesses and len(row.labels) >= ENOUGH_IMAGES
