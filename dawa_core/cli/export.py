"""dawa export"""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from dawa_core.cli import common
from dawa_core.core.threat import Threat
from dawa_core.data.datasets import load_dataset
from dawa_core.models.bundled import DEFAULT
from dawa_core.support.devices import DEVICE_VARIABLE, choose_device
from dawa_core.views.subjects import DefenseRef, Sample, gallery_samples, images_to_record

_MOST_IMAGES = 200


@common.with_model_options
def export(
    out: Annotated[Path, Option(help="The site's folder. Only an earlier export is replaced.")],
    sources: Annotated[
        list[str] | None,
        Option(
            "--defense",
            help="A bundled name, a checkpoint, or package.module:function. Repeat it for several.",
        ),
    ] = None,
    data: common.Data = "gallery",
    limit: Annotated[
        int | None,
        Option(min=1, max=_MOST_IMAGES, help="Images for each defense: 20, or fewer large ones."),
    ] = None,
    eps: Annotated[str | None, Option(help="In L∞, such as 8/255 (the default).")] = None,
    seed: int = 0,
    device: common.Device = None,
    *,
    given: common.Given,
) -> None:
    """Write the lesson and the Attack and Sink views as a site that needs no server."""
    # Here, since figures are slow to import.
    from dawa_core.export.saving import write_site
    from dawa_core.export.site import INDEX, site_files
    from dawa_core.views.lesson.study import Course

    threat, folder, courses = Threat.of(eps), out.expanduser(), []
    os.environ[DEVICE_VARIABLE] = str(choose_device(device))
    sources = sources or [DEFAULT]
    opened = common.open_all(sources, device, data, given)
    for source, (defense, overrides) in zip(sources, opened, strict=True):
        ref = DefenseRef(defense.name, source, (*overrides.items(),))
        courses.append(Course(ref, _samples(ref, data, limit), threat, seed))
    with common.progress_bar() as progress:
        size = write_site(folder, site_files(courses, progress))
    common.say(f"Wrote {size / 1e6:.1f} MB. Open it in a browser, or copy the folder to a host.")
    print(folder / INDEX)


def _samples(ref: DefenseRef, source: str, limit: int | None) -> tuple[Sample, ...]:
    defense, limit = ref.open(), limit or images_to_record(ref)
    if source == "gallery":
        return gallery_samples(ref)[:limit]
    classes, shape = defense.class_names, defense.input_shape
    data = load_dataset(source, class_names=classes, shape=shape, limit=limit)
    pairs = enumerate(zip(data.images(), data.labels.tolist(), strict=True))
    return tuple(Sample.of(ref, f"Image {n}", image, label) for n, (image, label) in pairs)
