"""Detect with OpenCV 4's own Darknet reader: CFG WEIGHTS SIDE IMAGE... Prints rows of xywh, score and class."""

import json
import sys

import cv2

cfg, weights, side, *images = sys.argv[1:]
net = cv2.dnn.readNetFromDarknet(cfg, weights)
results = []
for image in images:
    net.setInput(cv2.dnn.blobFromImage(cv2.imread(image), 1 / 255, (int(side), int(side)), swapRB=True))
    rows = [row for output in net.forward(net.getUnconnectedOutLayersNames()) for row in output.tolist()]
    results.append([[*row[:4], score, index] for row in rows for index, score in enumerate(row[5:]) if score])
print(json.dumps(results))
