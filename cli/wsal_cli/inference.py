"""The commands that run a model and check the installation."""

import os
from pathlib import Path
from typing import Annotated

import typer

from mmdet_wsal import apis
from wsal_cli.options import Device, ModelFile, PixelSize, Precision
from wsal_cli.terminal import show_progress

app = typer.Typer()
MAX_LISTED_FAILURES = 5


@app.command("infer")
def run_infer(
    model: ModelFile,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images, videos, DICOM files or directories.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the results.")],
    device: Device = "auto",
    precision: Precision = "auto",
    overlays: Annotated[bool, typer.Option("--overlays", help="Draw the boxes on copies of images and clips.")] = False,
    gallery: Annotated[bool, typer.Option("--gallery", help="Write a page of the files, ranked by score.")] = False,
    dicom: Annotated[bool, typer.Option("--dicom", help="Write DICOM results, which identify the patient.")] = False,
    coco: Annotated[bool, typer.Option("--coco", help="Also write the boxes as COCO results.")] = False,
    coco_ids: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write COCO results with the ids of this COCO or dataset file.")
    ] = None,
    patient_pattern: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Extracts the patient id from a file's path, for patients.csv.")
    ] = None,
    pixel_size: PixelSize = None,
    every_frame: Annotated[bool, typer.Option("--every-frame", help="Do not skip a clip's duplicate frames.")] = False,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Process shard I of N; give each its own --out.")] = "0/1",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Discard earlier results in --out.")] = False,
) -> None:
    """Find lesions in images and clips. Run it again to resume after an interruption."""
    # NumPy would start a thread per core on import, beside the pipeline's own.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    loaded = apis.load_model(model, device, precision)
    with show_progress("Predicting") as progress:
        report = apis.infer(
            loaded,
            paths,
            out,
            overlays=overlays,
            gallery=gallery,
            dicom=dicom,
            coco=coco,
            coco_ids=coco_ids,
            patient_pattern=patient_pattern,
            pixel_size=pixel_size,
            every_frame=every_frame,
            shard=shard,
            overwrite=overwrite,
            progress=progress,
        )
    _print_report(report, loaded.card.classes, out)
    if loaded.card.calibration_warning:
        typer.echo(loaded.card.calibration_warning, err=True)
    if not loaded.card.has_box_supervision:
        typer.echo("The model was trained without boxes, so its locations and sizes are rough.", err=True)


def _print_report(report: "apis.InferenceResult", classes: tuple[str, ...], out: Path) -> None:
    if report.resumed_file_count:
        typer.echo(f"Files already done by an earlier run: {report.resumed_file_count}.")
    finding_counts = ", ".join(f"{report.file_counts_by_label[name]} {name}" for name in reversed(classes))
    clips = [file.frames for file in report.files if file.frames > 1]
    clip_summary = f" (clips: {len(clips)}, with {sum(clips)} frames)" if clips else ""
    typer.echo(f"Files: {len(report.files)}{clip_summary}. Flagged: {sum(file.flagged for file in report.files)}.")
    typer.echo(f"By most severe lesion: {finding_counts}, {report.file_counts_by_label[None]} with none.")
    if names := [file.image for file in report.files if file.out_of_distribution]:
        typer.echo(
            f"Out of distribution, so not assessed and not cleared: {len(names)}, such as {names[0]}. "
            "If these are your site's usual scans, extend the model with `wsal-cli calibrate`."
        )
    if report.patient_flags:
        typer.echo(f"Patients: {len(report.patient_flags)}. Flagged: {sum(report.patient_flags)}.")
    if report.missing_patient_count:
        typer.echo(
            f"Files in which --patient-pattern finds nothing, each counted as one: {report.missing_patient_count}."
        )
    for warning, names in report.warnings.items():
        typer.echo(f"Files such as {names[0]} ({len(names)} in all): {warning}")
    failures = [file for file in report.skipped if file.is_failure]
    for heading, files in (
        ("Files skipped because they could not be read", failures),
        ("Files with predictions, but a missing output", report.export_failures),
    ):
        if files:
            typer.echo(f"{heading}: {len(files)}.")
        for file in files[:MAX_LISTED_FAILURES]:
            typer.echo(f"  {file.name}: {file.reason}")
        if len(files) > MAX_LISTED_FAILURES:
            typer.echo("  The rest are in skipped.csv.")
    if other_count := len(report.skipped) - len(failures):
        typer.echo(f"Files skipped because they are not scans (masks, sheets and the like): {other_count}.")
    if report.missing_coco_id_count:
        typer.echo(
            f"Images left out of the COCO results because --coco-ids lacks them: {report.missing_coco_id_count}."
        )
    typer.echo(f"In {out}: {', '.join(report.output_names)}.")


@app.command("doctor")
def run_doctor() -> None:
    """Show versions and devices, and the fix for each problem."""
    problem_count = 0
    for finding in apis.check_environment():
        problem_count += finding.state == "problem"
        typer.echo(f"{finding.state:8}{finding.subject}: {finding.detail}")
        if finding.fix:
            typer.echo(f"{'':8}Fix: {finding.fix}")
    typer.echo(f"Problems: {problem_count}." if problem_count else "No problems found.")
    raise typer.Exit(1 if problem_count else 0)
