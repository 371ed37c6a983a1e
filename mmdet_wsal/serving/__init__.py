"""`wsal-cli serve`: an HTTP API and a DICOM node that share one model. It needs the `serve` extra, and no torch."""
