"""The errors and warnings of the package. Each message names a cause and a remedy."""


class DGPError(Exception):
    """Base of every error that this package raises on purpose."""


class OptionError(DGPError, ValueError):
    """An option or a config value is unknown or out of range."""


class DataError(DGPError, ValueError):
    """Data is missing, corrupt, ambiguous or outside the expected range."""


class IncompatibleError(DGPError, ValueError):
    """A strategy, model or stream cannot work with the plugin that it was given."""


class StateError(DGPError, ValueError):
    """Stored state is unreadable, or belongs to another model, method or run."""


class StorageError(DGPError, OSError):
    """A file could not be written."""


class DivergenceError(DGPError, FloatingPointError):
    """A loss, an activation or an output is NaN or infinite."""


class LayerTooWideError(DGPError, MemoryError):
    """The statistics of a layer would not fit in memory."""


class ProjectionWarning(UserWarning):
    """Training goes on, but with less protection or less room than the user may expect."""


class RobustnessWarning(UserWarning):
    """A model's gradient misled an attack, so further attacks were run."""
