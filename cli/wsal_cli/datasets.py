"""The commands that create a dataset file and export it."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mmdet_wsal import InputError, apis
from wsal_cli.options import DatasetFile
from wsal_cli.terminal import print_table, show_progress

app = typer.Typer()

MAX_LISTED_CASES = 8  # per heading, without --verbose


class YOrigin(StrEnum):
    top = "top"
    bottom = "bottom"


class BoxFormat(StrEnum):
    xywh = "xywh"
    xyxy = "xyxy"
    cxcywh = "cxcywh"


class MaskOrientation(StrEnum):
    itk = "itk"
    flipped = "flipped"
    transposed = "transposed"


class Check(StrEnum):
    unmatched = "unmatched"
    unusable = "unusable"
    odd_boxes = "odd-boxes"
    big_groups = "big-groups"
    crops = "crops"


def _parse_paths(paths: list[str] | None) -> list[str] | None:
    """Return [] for "none", and None (autodetect) if the option was omitted."""
    return [] if paths == ["none"] else paths or None


def _split_commas(values: list[str] | None) -> list[str]:
    return [name for text in values or () for name in text.split(",")]


def _parse_split_sources(values: list[str] | None) -> dict[str, list[str]]:
    sources: dict[str, list[str]] = {}
    for text in values or ():
        split, _, source = text.partition("=")
        if not source:
            raise InputError(f'--assign-split "{text}" is not SPLIT=SOURCE. For example: --assign-split test=test.txt.')
        sources.setdefault(split, []).append(source)
    return sources


def _make_column_option(content: str) -> object:
    return Option(metavar="NAME", help=f"The spreadsheet's column of {content}.", show_default=False)


@app.command("prepare", short_help="Create or update a dataset file.")
def run_prepare(
    images: Annotated[Path, Argument(metavar="IMAGES", help="A directory of image, video or DICOM files.")],
    out: Annotated[Path, Option(help="The dataset file. An existing one is updated.")],
    labels: Annotated[
        list[str] | None,
        Option(metavar="SHEET", help="A CSV, TSV or Excel sheet, or none. Default: directory names. Repeatable."),
    ] = None,
    boxes: Annotated[
        list[str] | None,
        Option(
            metavar="PATH",
            help="Masks, a sheet, or COCO, VOC, YOLO, CVAT, Label Studio, LabelMe or VIA files; or none. "
            "By default, those in IMAGES. Repeatable.",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Ignore paths that end with this pattern. Repeatable.")
    ] = None,
    keep_boxes: Annotated[
        int | None, Option(min=0, metavar="N", help="Withhold the boxes of all but N train images.")
    ] = None,
    seed: Annotated[int, Option(help="Seeds the stratified split and --keep-boxes.")] = 0,
    classes: Annotated[
        list[str] | None, Option(metavar="A,B", help="The classes, least severe first. Others are excluded.")
    ] = None,
    flag_classes: Annotated[
        list[str] | None, Option(metavar="A,B", help="The classes that raise the flag. Default: the most severe.")
    ] = None,
    maps: Annotated[
        list[str] | None,
        Option("--map", metavar="OLD=NEW", help="Map a label to a class, normal, unlabelled or skip. Repeatable."),
    ] = None,
    image_column: Annotated[str | None, _make_column_option("file names, or several with commas between")] = None,
    label_column: Annotated[
        str | None, _make_column_option("labels, or one-hot columns with commas between, or none")
    ] = None,
    patient_column: Annotated[str | None, _make_column_option("patients, or none")] = None,
    split_column: Annotated[str | None, _make_column_option("splits, or none")] = None,
    mask_column: Annotated[str | None, _make_column_option("mask files, or none")] = None,
    box_column: Annotated[str | None, _make_column_option("boxes, or four as x,y,w,h, or x,y,radius, or none")] = None,
    box_format: Annotated[BoxFormat | None, Option(help="The coordinate format of the spreadsheet's boxes.")] = None,
    y_origin: Annotated[
        YOrigin | None, Option(help="The image edge that the spreadsheet's y coordinates are measured from.")
    ] = None,
    mask_orientation: Annotated[
        MaskOrientation | None, Option(help="The axes of NIfTI masks, if the images don't confirm itk.")
    ] = None,
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="The encoding of text files, such as gbk.", show_default=False),
    ] = None,
    label_per_patient: Annotated[
        bool,
        Option("--label-per-patient", help="The spreadsheet labels patients: some image of each shows the lesion."),
    ] = False,
    copy_patient_label: Annotated[
        bool, Option("--copy-patient-label", help="As --label-per-patient, but every image shows the lesion.")
    ] = False,
    patient_pattern: Annotated[
        str | None, Option(metavar="REGEX", help="Its first group extracts the patient id from an image's path.")
    ] = None,
    shares: Annotated[
        tuple[float, float, float] | None,
        Option(metavar="TRAIN VAL TEST", help="The relative sizes of the splits.  [default: 70 15 15]"),
    ] = None,
    ignore_splits: Annotated[
        bool, Option("--ignore-splits", help="Ignore splits given by spreadsheets, lists or directories.")
    ] = False,
    assign_split: Annotated[
        list[str] | None,
        Option(metavar="SPLIT=SOURCE", help="Put the images in a list file, or matching a glob, in SPLIT. Repeatable."),
    ] = None,
    allow: Annotated[
        list[Check] | None,
        Option(metavar="CHECK", help=f"Skip a validation check: {', '.join(Check)}. Repeatable."),
    ] = None,
    accept_changes: Annotated[
        bool, Option("--accept-changes", help="Accept edited and deleted boxes; exclude deleted or modified images.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Recreate the file, discarding its answers.")] = False,
    verbose: Annotated[bool, Option("--verbose", help="List every case, not just the first few.")] = False,
) -> None:
    """Create or update a dataset file from images, labels and boxes."""
    if malformed := [text for text in maps or () if "=" not in text]:
        raise InputError(f'--map "{malformed[0]}" is not OLD=NEW. For example: --map 1=malignant.')
    columns = {
        "image": image_column,
        "label": label_column,
        "patient": patient_column,
        "split": split_column,
        "mask": mask_column,
        "box": box_column,
    }
    with show_progress("Reading") as progress:
        result = apis.prepare(
            images,
            out,
            labels=_parse_paths(labels),
            boxes=_parse_paths(boxes),
            ignore=ignore or (),
            encoding=encoding,
            allow=[check.value for check in allow or ()],
            keep_boxes=keep_boxes,
            seed=seed,
            classes=_split_commas(classes),
            flag_classes=_split_commas(flag_classes),
            mapping={old: new for old, _, new in (text.rpartition("=") for text in maps or ())},
            columns={role: name for role, name in columns.items() if name is not None},
            box_format=box_format.value if box_format else None,
            y_origin=y_origin.value if y_origin else None,
            mask_orientation=mask_orientation.value if mask_orientation else None,
            label_per_patient=label_per_patient,
            copy_patient_label=copy_patient_label,
            patient_pattern=patient_pattern,
            shares=shares,
            accept_changes=accept_changes,
            overwrite=overwrite,
            ignore_splits=ignore_splits,
            assign_splits=_parse_split_sources(assign_split),
            progress=progress,
        )
    lines = [f"{finding}." for finding in result.notes.messages]
    for heading, cases in result.notes.warnings.items():
        listed = cases if verbose else cases[:MAX_LISTED_CASES]
        lines += [f"\n{heading} ({len(cases):,}):", *(f"  {case}" for case in listed)]
        if len(listed) < len(cases):
            lines.append(f"  and {len(cases) - len(listed):,} more; --verbose lists them")
    typer.echo("\n".join(lines).encode(errors="backslashreplace").decode())
    print_table(*result.build_count_table())
    typer.echo(f"Wrote {out}: {len(result.dataset.scans):,} images.")
    typer.echo(f"Inspect them before you train: wsal-cli inspect {shlex.quote(str(out))} --out inspection --overwrite")


@app.command("export-coco", short_help="Write a plain COCO file for each split.")
def run_export_coco(
    dataset: DatasetFile,
    out: Annotated[Path, Option(help="The directory for train.json, val.json and test.json.")],
    pseudo: Annotated[bool, Option("--pseudo", help="Include pseudo boxes.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
) -> None:
    """Write a plain COCO file for each split, with only the boxed and the normal images."""
    files = apis.export_coco(dataset, out, pseudo=pseudo, overwrite=overwrite)
    rows = [(file.path, file.image_count, file.box_count, file.excluded_count) for file in files]
    print_table(("file", "images", "boxes", "omitted"), rows)
