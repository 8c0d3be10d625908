"""Reads the images that clients send, and turns them into the pixels that workers encode."""
