"""Checkpoints and Darknet weight files."""
