"""Telling a leak from other growth: in a process that is driven and inspected, and in a recording."""

#: Growth that finds no plateau within this many requests is a leak.
HORIZON = 2000
#: Where requests are not counted, it is this many seconds.
HORIZON_SECONDS = 60
#: A check calls growth a leak only if it is still there when nothing has been freed for this long.
SETTLE_SECONDS = 10
