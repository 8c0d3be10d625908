"""The messages that pass between the server's processes, and the sockets that carry them."""
