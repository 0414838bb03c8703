"""The error that bad input raises."""


class InputError(ValueError):
    """A mistake in the user's data, model or settings. The message names the cause."""
