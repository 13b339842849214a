"""The built-in cfg files, and the parser that turns cfg text into validated, typed settings.

This package does not import torch, so an invalid cfg is rejected immediately.
"""

from .config import Config, Node, load_config, parse_config
from .layers import Shape
from .net import Net

__all__ = ["Config", "Net", "Node", "Shape", "load_config", "parse_config"]
