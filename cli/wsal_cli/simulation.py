"""The commands that compare the query strategies, with a simulated reader."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from mmdet_wsal import apis
from wsal_cli.options import ALLOW_EXTRA_ARGUMENTS, PRESET_HELP, CfgOptions, Overwrite, collect_cfg_options, split_names
from wsal_cli.terminal import print_table, show_progress

app = typer.Typer()
simulate = typer.Typer(help="Compare query strategies with a simulated reader.", no_args_is_help=True)
app.add_typer(simulate, name="simulate")

PAPER_STRATEGIES = "variance,paper,random,mu,mi,ds,muuk,miuk,paper-0.2,paper-0.5,paper-0.8"


Strategies = Annotated[str, typer.Option(metavar="A,B", help="paper-0.5 is the paper's method with beta fixed at 0.5.")]
Seeds = Annotated[int, typer.Option(min=1, help="The number of repeats, with seeds 0, 1, 2, ...")]
RefusalRule = Annotated[
    Literal["contrast", "random", "none"],
    typer.Option(help="The simulated reader abstains on the 30% of lowest contrast, on a random 30%, or never."),
]


def _print_result(result: "apis.SimulationResult") -> None:
    print_table(*result.summary)
    print(f"Wrote {', '.join(map(str, result.files))}.")


@simulate.command("patches")
def run_patches(
    source: Annotated[
        Path, typer.Argument(help="A directory of patches, or a dataset file with all its boxes to crop them from.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR")],
    labels: Annotated[Path | None, typer.Option(metavar="SHEET", help="A directory's labels and patients.")] = None,
    model: Annotated[Path | None, typer.Option(metavar="MODEL.onnx", help="Use its embeddings, not HOG.")] = None,
    strategies: Strategies = PAPER_STRATEGIES,
    reader: RefusalRule = "contrast",
    split: Annotated[Literal["val", "test"], typer.Option(help="The split that accuracy is measured on.")] = "test",
    seeds: Seeds = 10,
    start: Annotated[int, typer.Option(min=1, help="The size of the random initial labelled set.")] = 50,
    queries: Annotated[int, typer.Option(min=1)] = 200,
    overwrite: Overwrite = False,
) -> None:
    """The paper's experiment: a classifier of mass against normal tissue."""
    with show_progress("Simulating") as progress:
        result = apis.simulate_patches(
            source,
            out,
            strategies=split_names(strategies.lower()),
            labels=labels,
            model=model,
            reader=reader,
            split=split,
            seeds=seeds,
            start=start,
            queries=queries,
            overwrite=overwrite,
            progress=progress,
        )
    _print_result(result)


@simulate.command("detector", context_settings=ALLOW_EXTRA_ARGUMENTS)
def run_detector(
    context: typer.Context,
    dataset: Annotated[Path, typer.Argument(metavar="FULL.json", help="A dataset file with all its boxes.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Finished trainings in it are reused.")],
    strategies: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="Default: coverage,random; with --minutes, verify,random. verify and verify-NAME verify, then draw.",
        ),
    ] = None,
    reader: RefusalRule = "contrast",
    seeds: Seeds = 5,
    start: Annotated[int, typer.Option(min=0, help="Boxed images to start with; 0 for labels only.")] = 10,
    rounds: Annotated[int, typer.Option(min=1)] = 2,
    per_round: Annotated[int | None, typer.Option(min=1, help="Queries between trainings. Default: 20.")] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Queries answered at a time. Default: 10.")] = None,
    minutes: Annotated[
        float | None, typer.Option(help="The reader's time per round, instead of --per-round and --batch.")
    ] = None,
    verify_seconds: Annotated[float, typer.Option(help="The time to verify a box, or to abstain.")] = 2,
    draw_seconds: Annotated[float, typer.Option(help="The time to draw an image's boxes.")] = 15,
    preset: Annotated[str, typer.Option(help=PRESET_HELP)] = "fast",
    cfg_options: CfgOptions = None,
) -> None:
    """The whole loop: select, answer, retrain the detector, and score its top-1 CorLoc."""
    if minutes is not None and (per_round is not None or batch is not None):
        raise typer.BadParameter("--minutes replaces --per-round and --batch; omit them")
    strategies = strategies or ("coverage,random" if minutes is None else "verify,random")
    result = apis.simulate_detector(
        dataset,
        out,
        strategies=split_names(strategies.lower()),
        reader=reader,
        seeds=seeds,
        start=start,
        rounds=rounds,
        per_round=per_round or 20,
        batch=batch or 10,
        minutes=minutes,
        verify_seconds=verify_seconds,
        draw_seconds=draw_seconds,
        preset=preset,
        cfg_options=collect_cfg_options(context, cfg_options),
    )
    _print_result(result)
