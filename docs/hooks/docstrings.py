"""The Griffe extension that makes docstrings valid Markdown for the API reference."""

import re

import griffe


class AsMarkdown(griffe.Extension):
    """Shows examples as code, and links the pages of the manual that a docstring names."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Rewrite the docstring of one module, class, function or attribute."""
        if obj.docstring is None:
            return
        text = obj.docstring.value.replace("::\n", ":\n")
        if ">>>" in text:  # Griffe formats a console session only under this title.
            text = text.replace("\nExample:\n", "\nExamples:\n")
        obj.docstring.value = re.sub(r"\bdocs/([\w-]+\.md)", r"[\g<0>](\1)", text)
