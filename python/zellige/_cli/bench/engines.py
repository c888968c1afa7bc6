"""ONNX Runtime and OpenVINO as peers: forward only, on a CPU, with their inputs and results bound in place."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from zellige._cli.bench.problem import Problem, RefusedError
from zellige._cli.bench.timing import Contender, milliseconds

_TRIALS = 3  # calls of each of an engine's forms, to find the fastest


def _operands(problem: Problem) -> tuple[Any, Any, Any, Any]:
    """q, k and v, and an additive mask unless there is none or it is the causal one."""
    if problem.is_backward or problem.shape.device != "cpu":
        raise RefusedError("it runs only forward, and on a CPU")
    pattern, first_key = problem.pattern, problem.pattern.first_key
    mask = None
    if first_key is None and pattern.kind != "causal":
        visible = pattern.dense[(None,) * (4 - pattern.dense.ndim)]
        mask = torch.zeros_like(visible, dtype=problem.q.dtype).masked_fill_(~visible, -torch.inf).contiguous()
    return problem.q, problem.k[:, :, first_key:].contiguous(), problem.v[:, :, first_key:].contiguous(), mask


def _is_causal(problem: Problem) -> bool:
    return problem.pattern.first_key is None and problem.pattern.kind == "causal"


def _fastest(*forms: Callable[[], Contender]) -> Contender:
    """Of the forms that take the problem. If none does, the first one's error stands for all."""
    trials, errors = [], []
    for form in forms:
        try:
            contender = form()
            trials.append((min(milliseconds(contender.call) for _ in range(_TRIALS)), contender))
        except Exception as error:
            errors.append(error)
    if not trials:
        raise errors[0]
    return min(trials, key=lambda trial: trial[0])[1]


def _onnx_node(
    operator: str, inputs: Mapping[str, Any], outputs: Mapping[str, Any], result: Any, **attributes: Any
) -> Contender:
    """A model of one node. An input of None is left out, and `result` is a view of an output as `[B, H, S, D]`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it reports usage unless this is set before it is imported
    import onnxruntime
    from onnx import helper

    def declared(arrays: Mapping[str, np.ndarray]) -> list[Any]:
        kind = helper.np_dtype_to_tensor_dtype
        return [helper.make_tensor_value_info(name, kind(x.dtype), x.shape) for name, x in arrays.items()]

    given = {name: x.numpy() for name, x in inputs.items() if x is not None}
    wanted = {name: x.numpy() for name, x in outputs.items()}
    domain, _, name = operator.rpartition(".")
    names = [name if name in given else "" for name in inputs]
    node = helper.make_node(name, names, list(wanted), domain=domain, **attributes)
    graph = helper.make_graph([node], "attention", declared(given), declared(wanted))
    versions = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    for arrays, bind in ((given, binding.bind_input), (wanted, binding.bind_output)):
        for name, x in arrays.items():
            bind(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)

    def call(_bound: Any = (given, wanted)) -> Any:  # the binding does not keep them alive
        session.run_with_iobinding(binding)
        return result

    return Contender(call, lambda: [call()])


def onnx_runtime(problem: Problem) -> Contender:
    """The fastest of its three attention operators."""
    shape, is_causal = problem.shape, _is_causal(problem)
    q, k, v, mask = _operands(problem)
    if shape.dtype == "bfloat16":
        raise RefusedError("it has no bfloat16 attention on a CPU")

    def by_token(x: Any) -> Any:
        return x.transpose(1, 2).flatten(2).contiguous()

    def from_tokens(x: Any) -> Any:
        return x.unflatten(2, (shape.heads, -1)).transpose(1, 2)

    def standard() -> Contender:
        out = torch.empty_like(problem.d_out)
        return _onnx_node("Attention", {"q": q, "k": k, "v": v, "mask": mask}, {"out": out}, out, is_causal=is_causal)

    def multi_head() -> Contender:
        inputs = {"q": by_token(q), "k": k, "v": v, "bias": None, "padding": None, "mask": mask}
        if shape.group > 1:
            inputs |= {name: inputs[name].repeat_interleave(shape.group, 1) for name in "kv"}
        out = by_token(torch.empty_like(problem.d_out))
        options = {"num_heads": shape.heads, "unidirectional": is_causal}
        return _onnx_node("com.microsoft.MultiHeadAttention", inputs, {"out": out}, from_tokens(out), **options)

    def group_query() -> Contender:
        """It is always causal, and adds the new keys and values to a cache."""
        if not (is_causal or (shape.q_len == 1 and mask is None)):
            raise RefusedError("it is causal")
        length, keys, values = k.shape[2], k.clone(), v.clone()
        inputs = {name: by_token(x[:, :, -shape.q_len :]) for name, x in {"q": q, "k": k, "v": v}.items()}
        inputs |= {"past_k": keys, "past_v": values, "last": torch.full([shape.batch], length - 1, dtype=torch.int32)}
        inputs["length"] = torch.tensor(length, dtype=torch.int32)
        out = by_token(torch.empty_like(problem.d_out))
        outputs = {"out": out, "present_k": keys, "present_v": values}
        options = {"num_heads": shape.heads, "kv_num_heads": shape.kv_heads}
        return _onnx_node("com.microsoft.GroupQueryAttention", inputs, outputs, from_tokens(out), **options)

    return _fastest(standard, multi_head, group_query)


def open_vino(problem: Problem) -> Contender:
    shape = problem.shape
    q, k, v, mask = _operands(problem)
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # then it reports no usage
    import openvino
    from openvino import opset13

    if shape.group > 1:
        k, v = k.repeat_interleave(shape.group, 1), v.repeat_interleave(shape.group, 1)
    kind = getattr(openvino.Type, shape.dtype.replace("float", "f"))

    def shared(x: Any) -> Any:
        bits = x if shape.dtype == "float32" else x.view(torch.float16)
        return openvino.Tensor(bits.numpy(), openvino.Shape(x.shape), kind)

    inputs, out = [x for x in (q, k, v, mask) if x is not None], torch.empty_like(problem.d_out)
    parameters = [opset13.parameter(list(x.shape), kind) for x in inputs]
    model = openvino.Model(opset13.scaled_dot_product_attention(*parameters, causal=_is_causal(problem)), parameters)
    # Left to itself it computes float32 models in bfloat16 where the CPU can.
    settings = {"INFERENCE_PRECISION_HINT": kind, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    settings["PERFORMANCE_HINT"] = "LATENCY"
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    for number, x in enumerate(inputs):
        request.set_input_tensor(number, shared(x))
    request.set_output_tensor(shared(out))

    def call(_bound: Any = inputs) -> Any:
        request.infer(share_outputs=True)
        return out

    return Contender(call, lambda: [call()])
