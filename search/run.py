"""`python search/run.py ARGS` is `protoprop search ARGS`, with no need to install the project."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # With this folder on the path, its modules would shadow the standard library's, on workers too.
    here = Path(__file__).resolve().parent
    sys.path[:] = [str(here.parent), *(p for p in sys.path if Path(p).resolve() != here)]

    from search.cli import main

    main(["search", *sys.argv[1:]])
