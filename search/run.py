"""`python search/run.py ARGS` is `protoprop search ARGS`, with no need to install the project."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # With this folder on the path, its modules would shadow the standard library's, on workers too.
    package_folder = Path(__file__).resolve().parent
    other_paths = [path for path in sys.path if Path(path).resolve() != package_folder]
    sys.path[:] = [str(package_folder.parent), *other_paths]

    from search.cli import main

    main(["search", *sys.argv[1:]])
