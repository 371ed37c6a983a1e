"""The commands that choose what to label: query selection and pseudo-labelling."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from mmdet_wsal import InputError, apis
from wsal_cli.options import Device, split_names
from wsal_cli.terminal import show_progress

app = typer.Typer()

STRATEGY_HELP = (
    "coverage (the default), variance, paper, paper-B with B from 0 to 1, mu, mi, ds, muuk, miuk or random. "
    "All but random need a model and the train split."
)


@app.command("select-queries", short_help="Choose the images that a reader labels next.")
def run_select_queries(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="[MODEL.onnx] DATASET.json", help="Omit the model if there is none yet."),
    ],
    out: Annotated[Path, typer.Option(metavar="BATCH", help="A new directory for the batch.")],
    n: Annotated[int | None, typer.Option("-n", min=1, help="The number of images to draw on. Default: 50.")] = None,
    minutes: Annotated[
        float | None,
        typer.Option(help="Instead of -n: the reader's time budget. The reader verifies boxes first, then draws."),
    ] = None,
    verify: Annotated[bool, typer.Option(help="With --minutes, --no-verify asks only for drawings.")] = True,
    strategy: Annotated[str | None, typer.Option(metavar="NAME", help=STRATEGY_HELP)] = None,
    reader: Annotated[
        str, typer.Option(metavar="NAME", help="Who will answer. Abstention is modelled per reader.")
    ] = "reader",
    split: Annotated[
        Literal["train", "val", "test"], typer.Option(help="val and test are sampled at random.")
    ] = "train",
    per_patient: Annotated[int | None, typer.Option(min=1, help="The maximum per patient, in train.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds random sampling.")] = 0,
    device: Device = "auto",
) -> None:
    """Choose the images that a reader should label next, and write them out as a batch."""
    if len(files) > 2:
        raise typer.BadParameter("give a model and a dataset file, or a dataset file alone")
    dataset_file = files[-1]
    with show_progress("Choosing images") as progress:
        result = apis.select_queries(
            dataset_file,
            out,
            model=apis.load_model(files[0], device) if len(files) == 2 else None,
            n=n,
            minutes=minutes,
            verify=verify,
            strategy=strategy,
            reader=reader,
            split=split,
            per_patient=per_patient,
            seed=seed,
            device=device,
            progress=progress,
        )

    if result.is_recovered:
        print(
            f"An interrupted run had already chosen {result.batch}, of {result.query_count} images. It is now in {out}."
        )
    else:
        print(f"Wrote {result.batch} to {out}: {result.query_count} of the {result.pool_size} {split} candidates.")
        requested_count = n or 50
        if minutes is not None:
            print(f"It is sized for {minutes:g} minutes, most valuable images first. The reader may stop at any time.")
        if minutes is None and result.query_count < min(requested_count, result.pool_size):
            print(
                f"Fewer than {requested_count}: no near-duplicates or frames without tissue, "
                f"and at most {per_patient or apis.DEFAULT_MAX_PER_PATIENT} per patient (--per-patient)."
            )
        if minutes is None and result.pool_size < requested_count:
            print(
                f"{requested_count} were asked for, but only {result.pool_size} are left. "
                f"Other images: {result.exclusion_summary or 'none'}."
            )
    for image, warning in result.warnings.items():
        print(f"{image}: {warning}")
    print(f"Send {out / 'reader'} to the reader, who opens index.html in it. Check it for burned-in names first.")
    print(f"When the answers are back: wsal-cli add-answers {dataset_file} ANSWERS")


@app.command("pseudo-label", short_help="Add pseudo boxes to weak images by double prediction.")
def run_pseudo_label(
    files: Annotated[list[Path], typer.Argument(metavar="[MODEL.onnx] DATASET.json")],
    rule: Annotated[
        Literal["paper", "doubt"],
        typer.Option(help="paper: two overlapping boxes of different classes. doubt: one box of uncertain class."),
    ] = "paper",
    classes: Annotated[
        str, typer.Option(metavar="A,B", help="Default: the most severe class for paper, and all classes for doubt.")
    ] = "",
    undo: Annotated[bool, typer.Option("--undo", help="Remove all pseudo boxes; needs no model.")] = False,
    device: Device = "auto",
) -> None:
    """Add pseudo boxes to the weak images on which the model localizes a lesion but is uncertain of its class."""
    if len(files) != 2 and not (undo and len(files) == 1):
        raise InputError("Give MODEL.onnx and DATASET.json, or --undo and DATASET.json.")
    if undo:
        print(f"Removed {apis.remove_pseudo_labels(files[-1])} pseudo boxes.")
        return
    with show_progress("Predicting") as progress:
        result = apis.pseudo_label(
            files[0], files[1], rule=rule, classes=split_names(classes), device=device, progress=progress
        )
    print(f"Boxed {result.box_count} of {result.candidate_count} weak {' or '.join(result.classes)} images.")
    if result.box_count:
        print("The boxes are model-labelled. The next training uses them; --undo removes them.")
    elif result.candidate_count and rule == "paper":
        print("No image had a double prediction: two overlapping boxes of different classes.")
