"""The command that runs the whole loop."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mmdet_wsal import apis
from wsal_cli.options import ALLOW_EXTRA_ARGUMENTS, CfgOptions, Device, Precision, Preset, Seed, collect_cfg_options
from wsal_cli.terminal import print_blocks, show_progress

app = typer.Typer()


@app.command("run", context_settings=ALLOW_EXTRA_ARGUMENTS, short_help="Run one round of the whole loop.")
def run_study(
    context: typer.Context,
    out: Annotated[Path, Option(metavar="STUDY_DIR", help="Holds the dataset, each round, and the answers files.")],
    images: Annotated[
        str | None, Argument(metavar="[IMAGES]", help="Omit it to use STUDY_DIR/dataset.json as `prepare` wrote it.")
    ] = None,
    labels: Annotated[Path | None, Option(metavar="SHEET", help="Default: directory names.")] = None,
    minutes: Annotated[float, Option(metavar="M", help="The reader's time for the next batch.")] = 15,
    reader: Annotated[str, Option(metavar="NAME", help="Who will answer.")] = "reader",
    preset: Preset = None,
    cfg_options: CfgOptions = None,
    seed: Seed = None,
    warm_start: Annotated[
        bool, Option("--warm-start", help="Fine-tune the previous round's model, in a quarter of the steps.")
    ] = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Prepare, inspect, train, export, evaluate and select the next batch.

    Put the reader's answers file in STUDY_DIR and repeat the command for the next round. It resumes after an
    interruption, and redoes only what has changed.
    """
    assignments = collect_cfg_options(context, cfg_options)
    # Without IMAGES, the second value of --cfg-options is parsed as that argument.
    if images and cfg_options and "=" in images and not Path(images).exists():
        assignments.append(images)
        images = None
    with show_progress("Training", slow=True) as progress:
        result = apis.run_study(
            images,
            out,
            labels=labels,
            minutes=minutes,
            reader=reader,
            preset=preset,
            options=apis.parse_cfg_options(assignments),
            seed=seed,
            warm_start=warm_start,
            device=device,
            precision=precision,
            progress=progress,
        )
    if result.report:
        print_blocks(apis.summarize_report(result.report))
    print(f"Model: {result.model_file}")
    if result.batch_directory:
        print(f"Send {result.batch_directory / 'reader'} to the reader, after checking it for burned-in names.")
        print(f"Put the answers file in {out}, and repeat this command.")
