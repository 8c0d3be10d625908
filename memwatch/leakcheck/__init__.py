"""Drives a server or a function with requests, inspects its processes, and says whether it leaks."""

#: A check calls growth a leak only if it is still there when nothing has been freed for this long.
SETTLE_SECONDS = 10
