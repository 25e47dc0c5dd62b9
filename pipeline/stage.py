"""Stages and task graphs. A task's key is the hash of its stage name, stage version and arguments."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from cosegment.storage.store.serialization import Ref, SerializedRecord
from cosegment.storage.store.store import Store
from cosegment.tasks.numerics.device import CPU, Device

type BatchFunction[ItemT, ResultT] = Callable[[Device, Sequence[ItemT]], Sequence[ResultT]]
# Takes the arguments of `run_on_device`.
type GpuRunner = Callable[[BatchFunction[Any, Any], Any, Hashable, float], Any]


@dataclass(frozen=True)
class Stage[**P, T]:
    """A pure function from references and settings to a record.

    Attributes
    ----------
    function : callable
        The implementation.
    name : str
        Prefix of the task keys, also shown in progress reports.
    version : int
        Hashed into the task keys.
    supports_gpu : bool
        Whether the function calls `run_on_device`.
    is_barrier : bool
        Whether all other tasks wait for this one, so that it may use its worker's idle threads.
    """

    function: Callable[P, T]
    name: str
    version: int
    supports_gpu: bool
    is_barrier: bool

    def __post_init__(self) -> None:
        # Pickle looks up the name from `__reduce__` in this module.
        object.__setattr__(self, "__module__", self.function.__module__)

    def __reduce__(self) -> str:
        """Pickle by qualified name, like a plain function."""
        return self.function.__name__


def stage[**P, T](
    name: str, version: int, supports_gpu: bool = False, is_barrier: bool = False
) -> Callable[[Callable[P, T]], Stage[P, T]]:
    """Return a decorator that turns a function into a `Stage`, which documents the parameters.

    Increment `version` with every change that alters the function's results.
    """
    return lambda function: Stage(function, name, version, supports_gpu, is_barrier)


@dataclass(frozen=True)
class Task:
    """One call of a stage, and the key under which its result is stored."""

    key: str
    stage: Stage[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def __repr__(self) -> str:
        return self.key

    def compute(self, store: Store, gpu_runner: GpuRunner | None = None) -> None:
        """Call the stage and save its record in `store`. Without `gpu_runner`, it runs on the CPU."""
        context = _TaskContext(store, gpu_runner)
        with _current_context.set(context):
            record = self.stage.function(*self.arguments, **self.keywords)
        store.save(self.key, record, context.child_keys)


class Graph:
    """Tasks in topological order. Building the graph loads and computes nothing.

    Attributes
    ----------
    store : Store
        Store that the tasks' references point into.
    tasks : dict of str to Task
        Tasks by key.
    dependencies : dict of str to list of str
        Keys of the tasks that each task waits for.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.tasks: dict[str, Task] = {}
        self.dependencies: dict[str, list[str]] = {}

    def add_task[**P, T](self, stage: Stage[P, T], *arguments: P.args, **keywords: P.kwargs) -> Ref[T]:
        """Add a call of `stage` that depends on each `Ref` in its arguments, and return its own `Ref`."""
        call = SerializedRecord((stage.name, stage.version, arguments, dict(sorted(keywords.items()))))
        key = f"{stage.name}-{call.compute_digest()}"
        self.tasks[key] = Task(key, stage, arguments, keywords)
        self.dependencies[key] = [other_key for other_key in call.referenced_keys if other_key in self.tasks]
        return self.store.get_ref(key)

    def compute(self) -> None:
        """Compute the missing records in this thread. Inside a stage, they use that stage's GPU."""
        gpu_runner = _get_gpu_runner()
        for task in self.tasks.values():
            if not self.store.has_record(task.key):
                task.compute(self.store, gpu_runner)


@dataclass(frozen=True)
class _TaskContext:
    """The store and GPU of the running task, and the keys of the child records that it has saved."""

    store: Store
    gpu_runner: GpuRunner | None
    child_keys: list[str] = field(default_factory=list)


_current_context: ContextVar[_TaskContext] = ContextVar("task_context")


def _get_gpu_runner() -> GpuRunner | None:
    """Return the GPU runner of the running task, or None if it has none or no task is running."""
    context = _current_context.get(None)
    return context.gpu_runner if context else None


def store_child_record[T](record: T) -> Ref[T]:
    """Save part of the running stage's result as a separate record, which later tasks can load alone."""
    context = _current_context.get()
    ref = context.store.save_by_content(record)
    context.child_keys.append(ref.key)
    return ref


def run_on_device[ItemT, ResultT](
    function: BatchFunction[ItemT, ResultT], item: ItemT, batch_key: Hashable, batch_fraction: float
) -> ResultT:
    """Apply a batch function to one item, on a GPU if the running task was placed on one.

    Parameters
    ----------
    function : callable
        Takes a device and a sequence of items, and returns one result for each item.
    item : object
        Input of this task.
    batch_key : hashable
        On a GPU, items of different tasks share a batch if their keys are equal.
    batch_fraction : float
        Fraction of a batch's capacity that `item` occupies.

    Returns
    -------
    object
        The result for `item`.
    """
    gpu_runner = _get_gpu_runner()
    if gpu_runner is None:
        return function(CPU, [item])[0]
    return gpu_runner(function, item, batch_key, batch_fraction)
