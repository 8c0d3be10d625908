"""Recording another program: starting it, and following its processes from inside and from outside."""
