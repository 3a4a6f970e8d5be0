"""dawa audit"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dawa_core.audit.run import Audit, make_audit
from dawa_core.audit.single import ImageAudit, audit_image
from dawa_core.cli import common, runs
from dawa_core.cli.audit_data_set import DataSetAudit, falls_short, print_record, read_threshold
from dawa_core.core.defense import Defense
from dawa_core.data.images import image_size, is_image, read_image
from dawa_core.data.labels import find_label
from dawa_core.models.bundled import BUNDLED, DEFAULT
from dawa_core.support.errors import DawaError
from dawa_core.support.files import check_writable, write_atomically
from dawa_core.support.process_group import joined_group, own_device
from dawa_core.views.audit.report import audit_files, audit_json
from dawa_core.views.audit.words import attack_rows, remarks, verdict_of

_FILES = ("report.html", "audit.json", "adversarial.png")


@common.with_model_options
def audit(
    subject: Annotated[
        str | None,
        Argument(
            metavar="[IMAGE]",
            help="PNG, JPEG, HEIC or another image. Without one, all of --data is audited.",
        ),
    ] = None,
    defenses: Annotated[
        list[str] | None,
        Option(
            "--defense",
            help=f"A bundled name ({DEFAULT} if left out), a checkpoint, or "
            "package.module:function. On a data set, a second one is compared with the first.",
        ),
    ] = None,
    data: Annotated[
        str | None,
        Option(help="The data set to audit. Beside an IMAGE, only evidence about a checkpoint."),
    ] = None,
    eps: common.Eps = None,
    norm: runs.Norm = None,
    seed: int = 0,
    level: Annotated[str, Option(help="standard or thorough.")] = "standard",
    out: Annotated[
        Path | None,
        Option(help="A folder for report.html and audit.json. A data set's audit resumes from it."),
    ] = None,
    as_json: common.AsJson = False,
    label: Annotated[
        str | None,
        Option(help="One image: its true class, by name or index. Else the model's own answer."),
    ] = None,
    full: Annotated[
        bool, Option("--full", help="One image: add AutoAttack, RayS and the smallest ε.")
    ] = False,
    limit: Annotated[int | None, Option(help="Data set: use only this many images.")] = None,
    fail_under: Annotated[
        str | None, Option(help="Data set: exit with 1 if robust accuracy is under this, as 0.3.")
    ] = None,
    quick: Annotated[
        bool, Option("--quick", help="Data set: leave out PGD and the smallest ε.")
    ] = False,
    allow_bound: Annotated[
        bool, Option("--allow-bound", help="Let --fail-under pass a figure that is only a bound.")
    ] = False,
    time_limit: Annotated[
        float | None,
        Option(
            min=0, help="Data set: seconds for each defense. Then the figure so far is a bound."
        ),
    ] = None,
    chunk: runs.Chunk = None,
    again: runs.Again = False,
    disguise: common.Disguise = None,
    device: common.Device = None,
    *,
    given: common.Given,
) -> None:
    """Is this image safe on this defense? With --data: how robust is it, and can I trust that?"""
    threshold = None if fail_under is None else read_threshold(fail_under)
    image, sources = _image_and_defenses(subject, defenses or [], data)
    if image:
        unusable: dict[str, object] = {"--limit": limit, "--fail-under": fail_under}
        unusable |= {"--chunk": chunk, "--time-limit": time_limit}
        unusable |= {"--quick": quick or None, "--again": again or None}
        _refuse(unusable, "a data set. Give --data and no image")
        _check_image_and_folder(image, out)
    else:
        _refuse({"--label": label, "--full": full or None}, "one image. Leave it out")
    if threshold is None:
        _refuse({"--allow-bound": allow_bound or None}, "--fail-under. Give that too")
    with joined_group() as group:
        device = own_device(device)
        opened = common.open_all(sources, device, data, given, disguise)
        loaded = [defense for defense, _ in opened]
        threat = runs.threat_for(loaded, eps, norm)
        attack = make_audit(threat.eps, threat.norm, seed, level, time_limit)
        # Options apply to every defense, so what was detected about one of two is not among them.
        settled = {k: v for k, v in opened[0][1].items() if opened[-1][1].get(k) == v} | given
        named = [*(("defense", source) for source in sources), *settled.items()]
        named = [(name, common.without_folders(value)) for name, value in named]
        if image:
            _audit_image(image, loaded[0], dict(named), label, attack, full, out, as_json, device)
            return
        assert data is not None
        record = DataSetAudit(
            audit=replace(attack, full=not quick),
            defenses=loaded,
            data=data,
            sources=[*named, ("data", common.without_folders(data))],
            limit=limit,
            chunk=chunk,
            device=device,
            again=again,
            is_gate=threshold is not None,
        ).run(out, group)
    if record:
        (common.print_json if as_json else print_record)(record)
        if threshold is not None and falls_short(record, threshold, allow_bound):
            raise Exit(1)


def _image_and_defenses(
    subject: str | None, defenses: list[str], data: str | None
) -> tuple[Path | None, list[str]]:
    """The one argument is an image or, as in `--defense D D2`, a second defense."""
    if subject is None and data is None:
        raise DawaError("Give an image to audit, or a data set with --data.")
    if subject is not None and (not defenses or is_image(subject, Path)):
        if len(defenses) > 1:
            raise DawaError("An image is audited on one defense. To compare two, give only --data.")
        return Path(subject), defenses or [DEFAULT]
    if data is None:
        assert subject is not None
        if subject not in BUNDLED:
            image_size(Path(subject))  # Says what is wrong with it as an image.
        raise DawaError("Two defenses are compared on a data set. Give one with --data.")
    sources = [*(defenses or [DEFAULT]), *([] if subject is None else [subject])]
    if len(sources) > 2:
        raise DawaError("An audit compares two defenses at most. For more, use dawa bench.")
    return None, sources


def _refuse(options: Mapping[str, object], purpose: str) -> None:
    if flags := [flag for flag, value in options.items() if value is not None]:
        raise DawaError(f"{flags[0]} is for {purpose}.")


def _check_image_and_folder(image: Path, out: Path | None) -> None:
    image_size(image)
    if out:
        check_writable(out)
        if taken := [name for name in _FILES if (out / name).exists()]:
            raise DawaError(f"{out / taken[0]} exists already. Choose another --out, or delete it.")


def _audit_image(
    image: Path,
    defense: Defense,
    settled: dict[str, str],
    label: str | None,
    attack: Audit,
    full: bool,
    out: Path | None,
    as_json: bool,
    device: str | None,
) -> None:
    pixels = read_image(image, defense.input_shape or (3, *image_size(image)))
    index = None if label is None else find_label(label, defense.class_names)
    with common.progress_bar() as progress:
        *_, result = audit_image(
            defense,
            pixels,
            label=index,
            eps=attack.threat.eps,
            seed=attack.seed,
            norm=attack.threat.norm,
            level=attack.level,
            quick=not full,
            device=device,
            progress=progress,
        )
    if as_json:
        common.print_json(audit_json(result, image.name, settled))
    else:
        _print(result)
    # After the verdict, so that a folder that cannot be written does not lose it.
    if out:
        for name, content in audit_files(result, image.name, settled).items():
            write_atomically(out / name, content)
            common.say(f"Wrote {out / name}")


def _print(result: ImageAudit) -> None:
    print(verdict_of(result).plain)
    for remark in remarks(result):
        print(remark)
    if result.rows:
        print()
        common.print_table(attack_rows(result), text_columns=2)
    for finding in result.report.findings:
        print(f"\n{finding.code}: {finding.title}. {finding.evidence} {finding.action}")
