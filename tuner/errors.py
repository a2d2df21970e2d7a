"""The errors that users see. Each message is one sentence that names the cause."""


class TunerError(Exception):
    """The base of every error that this package raises on purpose."""


class ArgumentError(TunerError, ValueError):
    """An argument, flag, setting or input file is wrong, or a rule refused a forced instance."""


class NotEnoughMemory(ArgumentError):
    """A problem's tensors, with the copies that tuning needs, do not fit the device."""


class DatabaseError(TunerError):
    """The database is damaged, foreign, from a newer release, or cannot be reached or written."""


class NotTunedError(TunerError, LookupError):
    """A call found no stored winner while the miss policy is `error`."""


class TuningError(TunerError, RuntimeError):
    """Tuning found no winner: the problem could not be set up, or every instance failed."""


class NotReached(TuningError):
    """A run's seconds were over before it came to a problem."""
