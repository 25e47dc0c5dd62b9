from .api import apply, fetch, rerun, segment, segment_video, submit
from .core.errors import CosegmentError
from .dataset_export import export
from .demo_dataset import demo
from .evaluation import Evaluation, evaluate
from .inputs.options import Options
from .result import Result
from .run_management import cancel, list_runs, prune, status, suggest, wait
from .run_reader import Run, open_run

__all__ = [
    "CosegmentError",
    "Evaluation",
    "Options",
    "Result",
    "Run",
    "apply",
    "cancel",
    "demo",
    "evaluate",
    "export",
    "fetch",
    "list_runs",
    "open_run",
    "prune",
    "rerun",
    "segment",
    "segment_video",
    "status",
    "submit",
    "suggest",
    "wait",
]
