"""The MkDocs hook that lets a page link to any file of the repository.

Links are written as they work on a code host, such as `../reports/README.md`. MkDocs knows only the
files in docs/, so this hook adds each linked file to the site, and adjusts the links to it.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
# This matches the path in a relative link, without its anchor.
_LINK_PATH = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the files outside docs/ that can be reached by links from the manual."""
    unread_pages = list(files.documentation_pages())
    while unread_pages:
        page = unread_pages.pop()
        for link in _LINK_PATH.findall(page.content_string):
            target = _target(page, link)
            if target.is_file() and files.get_file_from_path(_site_path(target)) is None:
                added = File.generated(config, _site_path(target), abs_src_path=str(target))
                files.append(added)
                if added.is_documentation_page():
                    unread_pages.append(added)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Return the page with each link pointing to its target's place in the site."""

    def adjust(match: re.Match[str]) -> str:
        folder = posixpath.dirname(page.file.src_uri) or "."
        return posixpath.relpath(_site_path(_target(page.file, match[0])), folder)

    return _LINK_PATH.sub(adjust, markdown)


def _target(page: File, link: str) -> Path:
    return (Path(str(page.abs_src_path)).parent / link).resolve()


def _site_path(path: Path) -> str:
    """Return a file's place in the site. Source files end in .txt, so that browsers show them."""
    relative = path.relative_to(ROOT).as_posix()
    if relative.startswith("docs/"):
        return relative.removeprefix("docs/")
    suffix = "" if path.suffix in (".md", ".png") else ".txt"
    return f"project/{relative.lstrip('.')}{suffix}"  # MkDocs leaves out hidden files.
