"""The `wsal-cli` command. It parses arguments, calls `mmdet_wsal.apis` and prints the result."""
