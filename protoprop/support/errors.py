"""The exceptions for mistakes that the user can correct."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """An error in the user's input, such as a space, the data, a method or an argument.

    The message says where the mistake is, what is wrong and how to correct it. A command prints it
    and exits with status 2.

    Example:
        >>> import protoprop
        >>> try:
        ...     protoprop.Settings(batch_size=1)
        ... except protoprop.InputError as error:
        ...     print(error)
        batch_size cannot be 1. Give 2 or more.
    """


class FieldError(InputError):
    """An error in the value of one setting or data key.

    The message has no location. The code that read the key knows its file and line, and adds them.

    Args:
        key: The name of the setting or data key.
        message: What is wrong, and how to correct it.
    """

    def __init__(self, key: str, message: str) -> None:
        super().__init__(key, message)
        self.key = key
        self.message = message

    def __str__(self) -> str:
        return self.message


def did_you_mean(word: object, options: Iterable[str]) -> str:
    """Suggest a correction for a misspelt name.

    Args:
        word: What the user wrote. It is compared as text, in lower case.
        options: The valid names.

    Returns:
        A sentence that names the closest option, or lists them all if none is close.
    """
    names = list(options)
    closest = get_close_matches(str(word).lower(), names, n=1)
    if closest:
        return f"Did you mean {closest[0]!r}?"
    return f"Use one of: {', '.join(names)}."
