"""Exceptions of ``unisono.Group``. All except ``ArgumentError`` fail the group on all ranks."""


class Error(RuntimeError):
    rank: int | None = None
    """The rank that caused the error."""
    operation: str | None = None
    sequence: int | None = None
    """The sequence number of the collective in its group, starting at 1."""


class ArgumentError(Error, ValueError):
    """An argument is invalid. No buffer was modified, and the group remains usable."""


class TimedOutError(Error):
    """A timeout expired."""


class PeerLostError(Error):
    """A rank exited, left the group or cannot be reached."""


class MismatchError(Error):
    """Ranks called different collectives, or passed incompatible arguments."""


class AbortedError(Error):
    """The group was aborted, interrupted or closed."""


class ResourceError(Error):
    """An operating system call or a store request failed."""


class NotAMemberError(Error):
    """The launcher started this process, but not as a rank."""
