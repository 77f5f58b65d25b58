"""The Python interface, on which the commands are built too. docs/python.md is its manual."""
