"""The errors that memwatch explains instead of printing a traceback."""


class MemwatchError(Exception):
    """A problem that the user can put right. The message names the cause and the next step."""


class UnreadableError(Exception):
    """A probe could not take a reading. The message is the reason that the ledger shows."""


class NoRoomError(Exception):
    """A census was refused, because the process has too little memory left for it."""
