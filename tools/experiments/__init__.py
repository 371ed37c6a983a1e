"""The accuracy experiments of docs/results.md and docs/new-hospital.md."""
