"""The errors that a user can mend."""


class DawaError(Exception):
    """Bad input. The message is one line that names the cause and the remedy."""


class ModelError(DawaError):
    """The user's model raised it, in its forward or its backward pass."""


class StaleRunError(DawaError):
    """A run folder holds the results of a model that has since changed."""


class DawaWarning(UserWarning):
    """Something that changes how a result should be read."""
