"""The only exception that the CLI prints as a message instead of a traceback."""


class InputError(Exception):
    """Invalid user input. The message names the file, the position, the cause and the remedy."""
