"""`detector demo`."""

import time
from argparse import Namespace
from collections import deque
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...engine.inference.video import CODECS, Video, format_source, open_video_writer
from ...engine.inference.writers import open_darknet_json
from ...utils.drawing import draw_detections
from ...utils.errors import InputError
from ...utils.files import move_to_backup
from ...utils.images import write_image
from ...utils.signals import handle_stop_signals
from ..result_files import check_replaceable, is_darknet_result
from .common import open_detector
from .images import NMS_IOU, filter_hidden_classes, format_detection_lines
from .window import Window


def run_subcommand(args: Namespace) -> int:
    """Detect in the video `args.source`, or in the camera `args.camera`."""
    check_replaceable(args.json_file_output, is_darknet_result)
    detector = open_detector(args)
    window = Window("Demo", not (args.dont_show or args.prefix or args.benchmark))
    recent_outputs: deque[list[Tensor]] = deque(maxlen=args.avgframes)
    source = args.camera if not args.source else args.source if "://" in args.source else Path(args.source)
    if (out := args.out_filename) and out.suffix.lower() not in CODECS:
        raise InputError(f"{out}: a video's name must end in {', '.join(CODECS)}.")
    if out and isinstance(source, Path) and out.resolve() == source.resolve():
        raise InputError(f"{out}: is the source too. Choose another name.")
    with ExitStack() as stack:
        video = stack.enter_context(Video(source))
        json_path = args.json_file_output
        write_frame = out and stack.enter_context(
            open_video_writer(move_to_backup(out), video.fps, np.asarray(video.first_frame))
        )
        add_json = json_path and stack.enter_context(open_darknet_json(json_path, detector.names))
        stop = stack.enter_context(handle_stop_signals())
        start_time = frame_time = time.perf_counter()
        for frame_count, (_, frame) in enumerate(video, 1):
            if detector.tile_size:
                (rows,) = detector.predict_batch([frame], args.thresh, NMS_IOU)
            else:
                recent_outputs.append(detector.run_network(frame))
                outputs = [torch.stack(each).mean(0) for each in zip(*recent_outputs, strict=True)]
                transform = detector.preprocessor.get_transform(frame)
                ((rows,),) = detector.decode_rows(outputs, [transform], [(args.thresh, NMS_IOU)])
            detections = filter_hidden_classes(rows, detector.names)
            if add_json:
                add_json(format_source(source), detections)
            if not args.benchmark:
                lines = format_detection_lines(detections, frame, detector.names, args.ext_output)
                print("Objects:\n\n" + "".join(lines), end="")
            if (write_frame or args.prefix or window.open) and not args.dontdraw_bbox:
                frame = draw_detections(frame, detections, detector.names)
            if write_frame:
                write_frame(frame)
            if args.prefix:
                write_image(move_to_backup(Path(f"{args.prefix}_{frame_count:08d}.jpg")), frame)
            previous_time = frame_time
            frame_time = time.perf_counter()
            elapsed = frame_time - start_time
            print(f"\nFPS:{1 / (frame_time - previous_time):.1f} \t AVG_FPS:{frame_count / elapsed:.1f}", flush=True)
            if not window.show_image(frame, wait=False) or stop.is_set() or 0 < args.time_limit_sec < elapsed:
                break
    return 0
