"""The evaluation report: its metrics, and its HTML, JSON and CSV files."""
