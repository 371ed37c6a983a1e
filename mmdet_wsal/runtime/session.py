"""ONNX Runtime sessions for the CPU and CUDA execution providers."""

import threading
from contextlib import redirect_stdout
from functools import cache, cached_property
from io import StringIO
from typing import Any, Literal

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from mmdet_wsal.runtime.gpus import get_gpu_count
from mmdet_wsal.runtime.metadata import INPUT_NAME, OPTIONAL_OUTPUT_NAMES, OUTPUT_NAMES
from mmdet_wsal.runtime.model_file import has_int16_safe_weights

Device = Literal["cpu", "cuda"]
CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
CUDA_HINT = "Run `wsal-cli doctor`, or install the CUDA libraries with `pip install 'mmdet-wsal[cuda]'`."
MAX_CUDA_BATCH_SIZE = 32
MAX_CUDA_BATCH_PIXELS = 2**21

# Two single-node ONNX models, stored serialized so that inference does not depend on the onnx package.
# y = MatMulInteger(a, b)
_INTEGER_MATMUL_GRAPH = bytes.fromhex(
    "08093a400a1a0a01610a0162120179220d4d61744d756c496e74656765723a001201675a090a016112040a0208"
    "025a090a016212040a02080362090a017912040a02080642040a001012"
)
# y = Conv(x, x)
_CONVOLUTION_GRAPH = bytes.fromhex(
    "08093a2c0a110a01780a01781201792204436f6e763a001201675a090a017812040a02080162090a017912040a02080142040a001012"
)


class CudaError(Exception):
    """CUDA is unusable. The message gives the cause and the fix."""


class InexactInt8Error(Exception):
    """A valid graph that the non-saturating int8 kernels reject, because its layers share weights (as in 0.1.0)."""


class Session:
    """A CPU session. Its batch size is 1, because dynamic quantization would make an output depend on its batch."""

    device: Device = "cpu"
    batch_size = 1
    thread_count = 1  # intra-op threads

    def __init__(self, graph: bytes, thread_count: int = 1) -> None:
        self.thread_count = thread_count
        try:
            saturates = detect_int8_saturation(int16_safe_weights=has_int16_safe_weights(graph))
            self._session = _create_cpu_session(graph, thread_count=thread_count, exact_int8=saturates)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            _create_cpu_session(graph)  # raises the original error if the graph is corrupt
            raise InexactInt8Error(str(error)) from error

    @property
    def provider(self) -> str:
        """The execution provider in use, which may differ from the requested one."""
        return self._session.get_providers()[0]

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        """The required outputs, followed by the optional ones that the graph has."""
        graph_outputs = {output.name for output in self._session.get_outputs()}
        return (*OUTPUT_NAMES, *(name for name in OPTIONAL_OUTPUT_NAMES if name in graph_outputs))

    def run(self, images: NDArray[np.uint8]) -> list[NDArray[Any]]:
        """Return the graph's outputs for N <= `batch_size` letterboxed images (N, height, width). Thread-safe."""
        return self._session.run(self.output_names, {INPUT_NAME: images[:, None]})


class CudaSession(Session):
    """Pads every batch to `batch_size`, so that cuDNN selects its kernels once and outputs are batch-invariant."""

    device: Device = "cuda"

    def __init__(self, graph: bytes, *, low_latency: bool = False) -> None:
        self._session = _create_cuda_session(graph)
        self._lock = threading.Lock()
        batch_dimension, _, height, width = self._session.get_inputs()[0].shape
        if isinstance(batch_dimension, int):  # the graph has a static batch size
            self.batch_size = batch_dimension
        else:
            self.batch_size = 1 if low_latency else get_cuda_batch_size((width, height))
        try:
            self.run(np.zeros((1, height, width), dtype=np.uint8))
        except Exception as error:  # cuDNN loading and out-of-memory errors appear only in the first run
            hint = _get_cuda_failure_hint()
            raise CudaError(f"the model failed on the GPU ({str(error).strip()}). {hint}") from error

    def run(self, images: NDArray[np.uint8]) -> list[NDArray[Any]]:
        padded = np.zeros((self.batch_size, 1, *images.shape[1:]), dtype=np.uint8)
        padded[: len(images), 0] = images
        with self._lock:
            binding = self._session.io_binding()
            binding.bind_cpu_input(INPUT_NAME, padded)
            for name in self.output_names:
                binding.bind_output(name, self.device)
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            return [output[: len(images)] for output in binding.copy_outputs_to_cpu()]


def open_session(graph: bytes, device: Device, thread_count: int = 1, *, low_latency: bool = False) -> Session:
    return CudaSession(graph, low_latency=low_latency) if device == "cuda" else Session(graph, thread_count)


def get_cuda_batch_size(input_size: tuple[int, int]) -> int:
    """Return a batch size for inputs of (width, height), limited so that the activations fit on a small GPU."""
    width, height = input_size
    return min(MAX_CUDA_BATCH_SIZE, max(1, MAX_CUDA_BATCH_PIXELS // (width * height)))


def make_session_options(thread_count: int = 1) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # fatal only; errors are raised as exceptions anyway
    # The default is 1, since one image per core has a higher throughput than intra-op parallelism.
    options.intra_op_num_threads = thread_count
    return options


@cache
def detect_int8_saturation(*, int16_safe_weights: bool) -> bool:
    """Return True if this CPU's uint8 × int8 matmul saturates. Without VNNI, x86 adds pairs of products in int16.

    With `int16_safe_weights`, each adjacent pair of test weights sums to 128, so only a kernel that pairs the rows
    differently saturates.
    """
    column = (1, 127, 127, 1, 127, 1, 127, 1) if int16_safe_weights else (127,) * 8
    weights = np.tile(np.array(column, np.int8)[:, None], (2, 16))
    activations = np.full((16, 16), 255, np.uint8)
    (product,) = _create_cpu_session(_INTEGER_MATMUL_GRAPH).run(None, {"a": activations, "b": weights})
    return bool((product != 2 * 255 * sum(column)).any())


def run_self_test(device: Device) -> str:
    """Run a convolution, which needs cuDNN on CUDA, and return the execution provider that ran it."""
    session = _create_cuda_session(_CONVOLUTION_GRAPH) if device == "cuda" else _create_cpu_session(_CONVOLUTION_GRAPH)
    session.run(None, {"x": np.ones((1, 1, 3, 3), dtype=np.float32)})
    return session.get_providers()[0]


def _get_cuda_failure_hint() -> str:
    """Distinguish a broken CUDA installation from a failure of one graph, and return the remedy."""
    try:
        run_self_test("cuda")
    except Exception:  # ONNX Runtime's exceptions have no common base class
        return CUDA_HINT
    return "The CUDA self-test passes, so the cause is this graph or insufficient GPU memory. Try --precision fp32."


def _create_cpu_session(
    graph: bytes, *, thread_count: int = 1, exact_int8: bool = False
) -> onnxruntime.InferenceSession:
    options = make_session_options(thread_count)
    if exact_int8:
        # Selects the non-saturating uint8 × uint8 kernels. It is not always set, as it halves the speed with VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(graph, options, providers=[CPU_PROVIDER], enable_fallback=False)


def _create_cuda_session(graph: bytes) -> onnxruntime.InferenceSession:
    if not get_gpu_count():
        raise CudaError("no NVIDIA GPU is visible. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise CudaError("this build of ONNX Runtime has no CUDA provider. Run `wsal-cli doctor` for the fix.")
    with redirect_stdout(StringIO()):  # suppress its installation advice
        onnxruntime.preload_dlls()
    # TF32 has only fp16's mantissa, and the fp32 graph is the numerical reference.
    providers = [(CUDA_PROVIDER, {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}), CPU_PROVIDER]
    try:
        session = onnxruntime.InferenceSession(
            graph, make_session_options(), providers=providers, enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        hint = CUDA_HINT if graph == _CONVOLUTION_GRAPH else _get_cuda_failure_hint()
        raise CudaError(f"ONNX Runtime could not create a CUDA session ({str(error).strip()}). {hint}") from error
    # ONNX Runtime falls back to the CPU without raising.
    if CUDA_PROVIDER not in session.get_providers():
        raise CudaError(f"ONNX Runtime could not load the CUDA libraries. {CUDA_HINT}")
    return session
