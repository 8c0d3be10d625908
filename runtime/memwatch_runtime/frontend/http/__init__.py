"""The front end's HTTP server: its routes, the bodies that they read, and the replies that they write."""
