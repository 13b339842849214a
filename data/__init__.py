"""Datasets: file formats, augmentation and batch loading."""
