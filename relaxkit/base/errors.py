"""The error that users catch."""


class RelaxkitError(Exception):
    """Base of every error caused by a user's model, input or file."""
