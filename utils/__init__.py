"""Utilities that every other package may use. Nothing is imported here, so that `--help` stays quick."""
