"""`python -m search` is the `protoprop` command."""

from search.cli import main

if __name__ == "__main__":
    main()
