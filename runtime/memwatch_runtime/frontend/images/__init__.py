"""From what a client sends to an image's pixels. This all happens in the front end."""
