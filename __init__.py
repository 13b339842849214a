"""YOLOv4 training for one small GPU, with cross mini-batch normalization (CmBN)."""

import lazy_loader

__version__ = "0.1.0"

# __init__.pyi lists the public names. Each is imported on first use, so `import cmbn` loads neither torch nor OpenCV.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
