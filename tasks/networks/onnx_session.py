"""Inference on the CPU with ONNX Runtime."""

from collections.abc import Callable

import numpy as np


def create_onnx_function(serialized_model: bytes) -> Callable[..., list[np.ndarray]]:
    """Load a model as a thread-safe function of its inputs. Each call runs on the calling thread alone."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(serialized_model, options, providers=["CPUExecutionProvider"])
    input_names = [model_input.name for model_input in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(input_names, inputs, strict=True)))
