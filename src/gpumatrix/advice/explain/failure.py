"""The facts around one matched error, from which its fix is built."""

import dataclasses
import re
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from gpumatrix.advice.explain.distributions import distribution_of, owner_of_extension
from gpumatrix.advice.explain.setup import LoggedEnvironment
from gpumatrix.advice.explain.tracebacks import Frame, frames_in
from gpumatrix.model.families import TORCH
from gpumatrix.model.target import WINDOWS
from gpumatrix.model.verdict import Cause
from gpumatrix.verdicts.torch_builds import cuda_of
from gpumatrix.verdicts.versions import local_label, public, within

_BINARY_IN_PACKAGE = re.compile(
    r"(?:site|dist)-packages[/\\]+(\w{1,60})(?:[/\\.][^\s:'\"]{0,300})?\.(?:so|pyd|dll)\b"
)
_EXTENSION_MODULE = re.compile(
    r"(?<![\w/\\.-])([a-z]\w{1,60})\.(?:cpython-\d+|cp\d+|abi3)[\w-]*\.(?:so|pyd)\b"
)
# In a source folder, a package's extension lies in the folder of its name.
_IN_SOURCE_FOLDER = re.compile(r"[/\\]([a-z]\w{1,60})[/\\]+_\w{1,30}(?:\.[\w-]{1,40})?\.(?:so|pyd)\b")
# torch reports the library that it was opening after the loader's own error.
_NOT_LOADED = re.compile(
    r"Could not load this library: \S{0,300}?[/\\](\w{1,60})[/\\]+(?:lib[/\\]+)?[\w.-]+$", re.M
)
_WINDOWS_IMPORT = re.compile(r"DLL load failed while importing ([a-z]\w{1,50}_(?:cuda|ext))\b")
_BEING_BUILT = re.compile(
    r"(?:[Bb]uilding (?:wheel|editable) for|Could not build wheels for|Failed to build `?|/pip-install-\w+/)"
    r" ?(?!installable|wheel|CUDA)([A-Za-z][\w.-]{1,60}?)(?:_[0-9a-f]{32})?(?:[=@`/,\s]|$)"
)
_CUDA_OF_EXTENSIONS = re.compile(r"torch_extensions[/\\]+(?:Cache[/\\]+)?py\d+_(cu\d+)")
_CUDA_OF_TORCH = re.compile(r"PyTorch has CUDA [Vv]ersion[= ](\d\d\.\d)")
_FRAMEWORKS = {
    # jaxlib is built with XLA as an external source, which used to lie in TensorFlow's repository.
    "jax": re.compile(
        r"\bjax(?:lib)?\b|(?:Jax|Xla)RuntimeError|Unknown backend:? '?(?:gpu|cuda)"
        r"|external/(?:org_tensorflow|xla)/|Failed to allocate request for .{1,40} on device ordinal"
        r"|No GPU/TPU found|Not Enough GPU memory\?"
    ),
    "tensorflow": re.compile(
        r"tensorflow|/device:GPU|Could not load dynamic library '|DNN library is not found"
        r"|Failed to get convolution algorithm|Blas \w{4,12} launch failed|OOM when allocating tensor"
        r"|CUDA runtime implicit initialization|Allocator \(GPU_\d+_bfc\)"
    ),
    "ggml": re.compile(r"ggml|ollama|llama[._]cpp|llama runner|llama_model_load"),
    "cupy": re.compile(r"cupy|CuPy"),
    "ctranslate2": re.compile(r"ctranslate2|faster[_-]whisper|CUDA failed with error"),
    "onnxruntime": re.compile(r"onnxruntime|ONNX ?Runtime|Non-zero status code returned while"),
    "paddle": re.compile(r"[Pp]addle|\(External\) CU|ExternalError: CU|PreconditionNotMet"),
    "tensorrt": re.compile(r"\[(?:TRT|TensorRT)\]|this TensorRT release|nvinfer1::|^tensorrt$"),
    "numba": re.compile(r"numba\.cuda|Call to cu\w+ results in"),
    "darknet": re.compile(r"^darknet(?::|$)|Darknet error|CUDA status Error: file"),
    "opencv": re.compile(r"Gpu API call|DNN module was not built"),
    "caffe": re.compile(r"Check failed: (?:status|error) == (?:CUDNN|CUBLAS|CURAND|cudaSuccess)"),
}
# Java, .NET, Rust and Node, a frozen program, and the dynamic loader starting an executable.
_NO_PYTHON_TO_CHANGE = re.compile(
    r"ai\.onnxruntime|java\.lang\.|Microsoft\.ML\.|DllNotFoundException|panicked at|node_modules"
    r"|\[ErrorCode:\w|Failed to execute script|execution cannot proceed|missing from your computer"
    r"|^(?!\S*python)\S+: error while loading shared libraries",
    re.M,
)
# TensorFlow had this folder up to 2.10, and NVIDIA's wheels begin with CUDA 11 and cuDNN 8.
_BEFORE_NVIDIAS_WHEELS = re.compile(
    r"tensorflow[/\\]stream_executor|libcudnn\.so\.[5-7]\b|cudnn64_[5-7]\.dll|CuDNN library: [4-7]"
    r"|libcu(?:dart|blas)\.so\.(?:[89]|10)\b|DNN library is not found"
)
_UNRELEASED = re.compile(r"dev|\da\d")
# These only start the program, so they are never the package that failed.
_LAUNCHERS = ("IPython", "ipykernel", "pip", "pkg_resources", "_pytest")
_CAPABILITIES_OF_JETSONS = (32, 53, 62, 72, 87)
_UV_PROJECT = re.compile(r"\buv (?:add|sync|lock|run)\b")


def _owner_of(binary: re.Match[str]) -> str | None:
    """The distribution for a match whose first group is a package's folder, or the compiled module itself."""
    is_folder = binary.string[binary.end(1) :].startswith(("/", "\\", ".libs"))
    return distribution_of(binary[1]) if is_folder and binary[1][0] != "_" else owner_of_extension(binary[1])


class Advice(NamedTuple):
    """What is empty here stays as the signature has it. A cause settles which of the signature's it is."""

    fix: str
    message: str = ""
    cause: Cause | None = None


@dataclasses.dataclass(frozen=True)
class Failure:
    cause: Cause  # the signature's
    line: str
    before: tuple[str, ...]
    after: tuple[str, ...]
    setup: LoggedEnvironment

    def installed(self, package: str) -> str:
        """The package's version with its label, or "" where the log does not give it."""
        return self.setup.packages.get(package, "")

    def with_only_torch(self, version: str) -> "Failure":
        """The same failure with another torch installed, so that a search starts from that one."""
        return dataclasses.replace(self, setup=replace(self.setup, packages={TORCH: version}))

    @cached_property
    def message(self) -> str:
        """The line with the next few, over which a message often goes on."""
        return " ".join([self.line, *self.after[:3]])

    @cached_property
    def surroundings(self) -> str:
        return "\n".join([*self.before, self.line, *self.after])

    @cached_property
    def frames(self) -> list[Frame]:
        """The traceback that led here, innermost last."""
        return frames_in(self.before)

    @property
    def source_line(self) -> str:
        return self.frames[-1].source if self.frames else ""

    @property
    def in_application(self) -> bool:
        """Whether a traceback is given, and ends in code that is not an installed package's."""
        return bool(self.frames) and self.frames[-1].package is None

    @cached_property
    def framework(self) -> str | None:
        """The framework that failed, where that is not torch."""
        # TensorFlow prints lines of its own in many programs that compute with torch.
        texts = [self.line, *self.packages[:1]]
        if self.frames and not self.packages:
            # A frozen program's paths begin with the package.
            texts += self.frames[-1].path.replace("\\", "/").split("/")[:-1][:1]
        if not self.frames and TORCH not in self.surroundings.lower():
            texts.append("\n".join([*self.before[-3:], *self.after[:3]]))
        for text in texts:
            for name, mark in _FRAMEWORKS.items():
                if mark.search(text):
                    return name
        return None

    @cached_property
    def packages(self) -> list[str]:
        """The installed packages in the traceback, by import name, innermost first."""
        packages = [frame.package for frame in reversed(self.frames) if frame.package]
        return [package for package in dict.fromkeys(packages) if package not in _LAUNCHERS]

    @cached_property
    def package(self) -> str | None:
        """The distribution that failed: the named binary's, the one being built, or the last frame's."""
        if binary := _BINARY_IN_PACKAGE.search(self.line) or _EXTENSION_MODULE.search(self.line):
            return _owner_of(binary)
        if binary := _IN_SOURCE_FOLDER.search(self.line) or _WINDOWS_IMPORT.search(self.line):
            return _owner_of(binary)
        if built := _BEING_BUILT.search(self.surroundings):
            return built[1].replace("_", "-")
        for frame in reversed(self.frames):
            # torch opens other packages' libraries for them.
            if not frame.path.endswith(("/_ops.py", "ctypes/__init__.py")):
                return distribution_of(frame.package) if frame.package in self.packages else None
        nearby = _BINARY_IN_PACKAGE.search("\n".join([*self.before, *self.after[:1]]))
        nearby = nearby or _NOT_LOADED.search("\n".join([self.line, *self.after]))
        return _owner_of(nearby) if nearby else None

    @property
    def culprit(self) -> str | None:
        """`package`, or without a traceback the framework whose message it is."""
        if self.package or self.framework in (None, "ggml"):
            return self.package
        return distribution_of(str(self.framework))

    @cached_property
    def outside_python(self) -> bool:
        """Whether the program has no Python environment that pip could change."""
        return not self.packages and bool(_NO_PYTHON_TO_CHANGE.search(self.surroundings))

    @property
    def capability(self) -> int | None:
        return self.setup.capability

    @cached_property
    def uses_system_cuda(self) -> bool:
        """Whether the program brings no CUDA libraries, so that it needs those on the library path."""
        if TORCH in self.packages:
            return False
        if self.framework == "tensorflow" and within(self.installed("tensorflow"), "<2.14"):
            return True
        if self.framework in ("ggml", "cupy", "darknet", "opencv", "caffe") or self.outside_python:
            return True
        return bool(_BEFORE_NVIDIAS_WHEELS.search(self.surroundings))

    @property
    def on_windows(self) -> bool:
        return self.setup.platform == WINDOWS

    @property
    def on_jetson(self) -> bool:
        return self.setup.jetson or self.capability in _CAPABILITIES_OF_JETSONS

    @property
    def in_uv_project(self) -> bool:
        return bool(_UV_PROJECT.search(self.surroundings))

    @property
    def torch_is_unreleased(self) -> bool:
        """Whether torch is a nightly or a vendor's build, such as that of NVIDIA's containers."""
        return bool(_UNRELEASED.search(public(self.installed(TORCH))))

    @cached_property
    def torch_cuda(self) -> str | None:
        """The CUDA that torch was built with, such as 12.4."""
        in_path = _CUDA_OF_EXTENSIONS.search(self.surroundings)
        label = local_label(self.installed(TORCH))
        if stated := _CUDA_OF_TORCH.search(self.message):
            return stated[1]
        return cuda_of(label) or (cuda_of(in_path[1]) if in_path else None)

    @property
    def cuda_in_use(self) -> str | None:
        """torch's CUDA, unless another framework failed: that brings its own, whatever torch has."""
        return None if self.framework else self.torch_cuda
