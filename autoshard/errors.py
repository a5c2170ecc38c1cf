"""The errors that autoshard raises."""


class AutoshardError(Exception):
    """Bad input, or a program that cannot be sharded. The message names the cause and the remedy."""


class MemoryLimitError(AutoshardError):
    """No plan was found that fits the memory limit."""


def shown(value: object, most: int = 200) -> str:
    """A faulty value, for a message. ``repr`` itself fails on thousands of digits, or of nested lists."""
    try:
        text = repr(value)
    except RecursionError:
        return f"a {type(value).__name__} that is nested too deeply"
    except ValueError:
        return "a number too large to show"
    return text if len(text) <= most else f"{text[: most - 3]}..."
