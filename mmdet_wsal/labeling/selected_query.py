"""The output of query selection, and the input of batch export."""

from dataclasses import dataclass

from mmdet_wsal.data.records import Box, QuestionType, Scan


@dataclass(frozen=True)
class SelectedQuery:
    """One question about a scan. A batch lists its queries by decreasing value."""

    scan: Scan
    suggestion: Box | None
    # The terms of the acquisition score. All queries of a batch have the same keys; empty if no model was used.
    score_terms: dict[str, float]
    question: QuestionType = "draw"  # "verify" needs a suggestion; without one it is logged as "draw"
    alternatives: tuple[Box, ...] = ()  # the next-best boxes, offered once the suggestion is rejected
    is_random: bool = False  # sampled uniformly from the pool, so its answer measures the model without bias
    model: str = ""  # the id of the selecting model; defaults to the suggestion's author
