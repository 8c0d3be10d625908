"""Errors that end a worker, because it can no longer stay in step with its replica."""


class PeerLostError(Exception):
    """A collective failed, which means that another rank has gone."""


class UnrecoverableOomError(Exception):
    """This rank ran out of memory inside a collective or a graph, so it cannot finish the step."""
