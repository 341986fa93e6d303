"""Mistakes in how abreast is used."""


class UsageError(RuntimeError):
    """Its message is one sentence that says what to do, and is shown with no traceback."""
