"""Runs the agent inside a program that does not know of it, without changing how that program behaves."""
