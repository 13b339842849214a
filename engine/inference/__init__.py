"""Detection in images and video."""
