"""Views of a recording, one format a file. None of them imports torch."""
