"""The report of a run, with its tables and charts. docs/test-and-report.md says what it shows."""
