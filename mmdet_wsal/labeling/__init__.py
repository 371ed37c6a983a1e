"""Export query batches for a reader, and import the reader's answers into the dataset file."""

from mmdet_wsal.labeling.answer_import import AnswerImportResult, add_answers
from mmdet_wsal.labeling.batch_export import BatchExportResult, export_batch

__all__ = ["AnswerImportResult", "BatchExportResult", "add_answers", "export_batch"]
