"""Telling a leak from other growth: in a process that is driven and inspected, and in a recording."""

#: Growth that finds no plateau within this many requests is a leak.
HORIZON = 2000
#: Where requests are not counted, it is this many seconds.
HORIZON_SECONDS = 60
