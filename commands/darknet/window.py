"""A preview window, if there is a display."""

import os
import sys

import cv2

from ...utils.images import Image

ESCAPE_KEY = 27


class Window:
    def __init__(self, title: str, enabled: bool) -> None:
        self.title = title
        # Without a display, OpenCV's GUI toolkit aborts the process.
        self.open = enabled and (sys.platform != "linux" or bool(os.environ.get("DISPLAY")))

    def show_image(self, image: Image, wait: bool) -> bool:
        """Display `image`, until a key press if `wait`. Returns False if the key was Escape."""
        if not self.open:
            return True
        cv2.namedWindow(self.title, cv2.WINDOW_NORMAL)
        cv2.imshow(self.title, image)
        return cv2.waitKey(0 if wait else 1) != ESCAPE_KEY
