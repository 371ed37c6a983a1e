"""The `infer` job: run a model over files, and write resumable results to an output directory."""
