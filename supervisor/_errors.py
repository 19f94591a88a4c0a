"""The supervisor's errors. The whole tree is drawn in `creche.agents._base._errors`."""

from ..agents import ConfigError, CrecheError


class JournalError(CrecheError):
    """The journal cannot be opened, read or written."""


class NoJournal(JournalError):
    """A reader found no journal, where a runner would make one."""


class UnknownSession(ConfigError):
    """The journal has no session with this id."""

    def __init__(self, id: str) -> None:
        super().__init__(id)
        self.id = id

    def __str__(self) -> str:
        return f"there is no session {self.id!r}; check the id, or it may have been forgotten"


class AlreadyDecided(ConfigError):
    """An approval has another answer, or has expired."""


class CannotResume(ConfigError):
    """This process could not keep to what a session's record says, and so has left it as it was."""


class SessionBusy(CrecheError):
    """The session is already being run, in this process or in another."""


class Closed(CrecheError):
    """The supervisor or pool takes no more work."""


class ClusterError(CrecheError):
    """Temporal cannot be reached, or refuses a request."""

    kind = "temporal"
    """The `reason` of a job that it kept from starting."""
