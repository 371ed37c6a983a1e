"""The commands that manage answers and batches, and show a study's status."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from mmdet_wsal import apis
from wsal_cli.options import DatasetFile, Overwrite
from wsal_cli.terminal import print_blocks

app = typer.Typer()

MAX_LISTED_CONFLICTS = 20


@app.command("add-answers")
def run_add_answers(
    dataset: DatasetFile,
    answers: Annotated[Path, typer.Argument(help="Saved by the review page, Label Studio (JSON) or CVAT (XML, zip).")],
    reader: Annotated[str | None, typer.Option(metavar="NAME", help="Who answered, if not the batch's reader.")] = None,
    account: Annotated[str | None, typer.Option(help="The account to import from a multi-user export.")] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="QUERY", help="Skip this query id. Repeatable.")] = None,
) -> None:
    """Add a reader's answers to the dataset. The command is idempotent."""
    result = apis.add_answers(dataset, answers, reader=reader, account=account, skip=skip or ())
    if result.added_counts:
        kinds = ", ".join(f"{count} {kind}" for kind, count in result.added_counts.items())
        print(f"Answers added: {result.added_counts.total()} ({kinds}).")
    elif not result.withdrawn_count:
        print("No new answers; the dataset is unchanged.")
    for count, description in (
        (result.revised_count, "Of these, replacing an earlier answer"),
        (result.withdrawn_count, "Undone by the reader since an earlier file, and now retracted"),
        (result.duplicate_count, "Already in the dataset"),
        (result.outdated_count, "Older than an answer in the dataset, so only logged"),
        (result.retracted_count, "Retracted earlier, and still so (see retract-answers --undo)"),
    ):
        if count:
            print(f"{description}: {count}.")
    for reason, queries in result.rejected_queries.items():
        ellipsis = ", ..." if len(queries) > 3 else ""
        print(f"Not an answer, {reason}: {len(queries)} ({', '.join(queries[:3])}{ellipsis}).")
    _print_rounds(result.rounds)
    _print_conflicts(result.conflicts, MAX_LISTED_CONFLICTS)


@app.command("retract-answers", short_help="Retract answers.")
def run_retract_answers(
    dataset: DatasetFile,
    targets: Annotated[list[str], typer.Argument(help="Query ids, images, batch names or batch directories.")],
    reader: Annotated[str | None, typer.Option(metavar="NAME", help="Only this reader's answers.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Restore retracted answers.")] = False,
) -> None:
    """Retract answers, so that their images can be queried again. The log keeps them."""
    answer_count = apis.retract_answers(dataset, targets, reader=reader, undo=undo)
    print(f"Answers {'restored' if undo else 'retracted'}: {answer_count}.")


@app.command("cancel-batch", short_help="Return a batch's open queries to the pool.")
def run_cancel_batch(
    dataset: DatasetFile,
    batch: Annotated[str, typer.Argument(help="Its name in `status`, such as round-2, or its directory.")],
) -> None:
    """Return a batch's unanswered images to the pool. Answers are kept, and late answers are still accepted."""
    name, open_count = apis.cancel_batch(dataset, batch)
    if open_count:
        print(f"Cancelled {name}. Images back in the pool: {open_count}.")
    else:
        print(f"{name} has no open queries.")


@app.command("status", short_help="Show the counts, the rounds, and whether to continue.")
def run_status(
    dataset: DatasetFile,
    all_conflicts: Annotated[bool, typer.Option("--all", help="List every conflict.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Plot the rounds to a PNG, SVG or PDF.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Count images and boxes; list each round's time and scores, and any conflicts."""
    status = apis.get_status(dataset, plot=plot, overwrite=overwrite)
    print(f"{dataset}: {status.image_count} images. Classes, least severe first: {', '.join(status.classes)}.")
    print("Patients: " + ", ".join(f"{count} {split}" for split, count in status.patient_counts.items()) + ".\n")
    print_blocks(status.tables)
    _print_rounds(status.rounds)
    print_blocks(status.round_tables)
    _print_conflicts(status.conflicts, len(status.conflicts) if all_conflicts else MAX_LISTED_CONFLICTS)
    if not status.conflicts:
        print("No conflicts.")
    print(f"\n{status.recommendation}")
    if status.needs_test_boxes:
        command = shlex.join(["wsal-cli", "select-queries", str(dataset), "--split", "test", "--out", "test-batch"])
        print(f"The test split has no boxes, so localisation cannot be scored. Have a reader draw some:\n  {command}")
    if plot:
        print(f"Wrote {plot}.")


def _print_rounds(rounds: Sequence["apis.RoundSummary"]) -> None:
    for query_round in rounds:
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in query_round.outcome_counts.items())
        details = ", ".join([query_round.split, query_round.asked_at[:10], *query_round.readers])
        print(f"{query_round.batch} ({details}): {outcomes}.")


def _print_conflicts(conflicts: Sequence["apis.Conflict"], limit: int) -> None:
    if conflicts:
        print(f"\nConflicts: {len(conflicts)}. The pathology label wins; correct the sheet, or use retract-answers.")
    for conflict in conflicts[:limit]:
        frame = f", frame {conflict.scan.frame + 1}" if conflict.scan.frames > 1 else ""
        query = f" ({conflict.query})" if conflict.query else ""
        print(f"  {conflict.scan.path}{frame}{query}: {conflict.cause}. Counts as {conflict.effect}.")
    if len(conflicts) > limit:
        print(f"  ... and {len(conflicts) - limit} more: wsal-cli status --all")
