"""Speed and memory benchmarks; see docs/performance.md. Run each as `python -m tools.benchmarks.NAME`."""
