"""Marker files that identify wsal-cli's own output directories."""

INFERENCE_MARKER_FILE = ".journal.jsonl"
"""Present in every output directory of `infer`. `prepare` doesn't report the files beside it as unread annotations."""
