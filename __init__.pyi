from .engine.evaluation.evaluator import Scores as Scores
from .engine.evaluation.evaluator import evaluate as evaluate
from .engine.export.darknet import export_darknet as export_darknet
from .engine.export.onnx import export_onnx as export_onnx
from .engine.inference.detections import Detection as Detection
from .engine.inference.detections import Detections as Detections
from .engine.inference.detector import Detector as Detector
from .engine.inference.loading import load as load
from .engine.inference.sources import Frame as Frame
from .engine.training.callbacks.run_directory import Run as Run
from .engine.training.fit import fit as fit
from .engine.training.fit import resume as resume
from .models.norm.conversion.api import collect_statistics as collect_statistics
from .models.norm.conversion.api import convert as convert
from .models.norm.conversion.api import revert as revert
from .models.norm.conversion.api import summarize as summarize
from .models.norm.layer import CmBNBase as CmBNBase
from .utils.errors import InputError as InputError

__version__: str
