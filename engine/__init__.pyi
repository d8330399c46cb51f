from .api.ace import ace
from .api.attack import attack
from .api.audit import audit
from .api.compare import compare
from .api.detector import detector
from .api.evaluate import evaluate
from .api.explain import explain
from .api.hint import hint
from .api.locate import locate
from .api.name import name
from .api.repair import repair
from .api.sanity import sanity
from .api.search import search
from .api.tcav import tcav
from .batch_runs.batch import batch
from .batch_runs.summary import BatchResult
from .concepts.extractor import ConceptExtractor, TrainingData
from .context.progress import Progress
from .context.run_context import Controls
from .data.image_table import PhotoTable
from .demos.demo import demo
from .errors import CancelledError, ConceptrtError, DeviceError, InputError, ModelError
from .localization.detector import Detector
from .localization.heatmaps import heat_map
from .report.result import Result, load
from .results.settings import AceSettings, TcavSettings
from .runtime.dense_outputs import Detections
from .runtime.model import Model
from .runtime.threads import set_threads
from .targets import Target

__all__ = [
    "AceSettings",
    "BatchResult",
    "CancelledError",
    "ConceptExtractor",
    "ConceptrtError",
    "Controls",
    "Detections",
    "Detector",
    "DeviceError",
    "InputError",
    "Model",
    "ModelError",
    "PhotoTable",
    "Progress",
    "Result",
    "Target",
    "TcavSettings",
    "TrainingData",
    "ace",
    "attack",
    "audit",
    "batch",
    "compare",
    "demo",
    "detector",
    "evaluate",
    "explain",
    "heat_map",
    "hint",
    "load",
    "locate",
    "name",
    "repair",
    "sanity",
    "search",
    "set_threads",
    "tcav",
]
