"""What a worker process runs."""

import argparse

import cv2
import torch

from cmbn.utils.devices import init_training_device

from .classifier import train_classifier
from .detector import train_detector
from .trial import Result, Trial


def run_trial(trial: Trial, args: argparse.Namespace) -> Result:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    cv2.setNumThreads(1)
    device = init_training_device(args.device)
    if trial.task == "cifar":
        return train_classifier(trial, args.cifar, device)
    return train_detector(trial, args.shared, device)
