"""Stores a run on disk, with one SQLite file for each process. docs/recording.md gives the format."""
