"""Text to tokens and back. This all happens in the front end."""
