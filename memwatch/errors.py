"""The errors that memwatch explains instead of printing a traceback."""


class MemwatchError(Exception):
    """Something the user can put right. The message names the cause and the next step."""


class UnreadableError(Exception):
    """A probe could not take a reading. The message is the reason that the ledger shows."""
