"""A run on disk: one SQLite file a process. The format is described in docs/recording.md."""
