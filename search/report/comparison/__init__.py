"""The report that compares several models, made from their runs alone. See docs/comparing.md."""
