"""What is known of the machine and the packages that failed."""

from msgspec import Struct

from gpumatrix.model.stack import CPU, gpu_order
from gpumatrix.model.target import WINDOWS

# gpumatrix builds for neither, but logs come from them.
MACOS = "macos-aarch64"
INTEL_MACOS = "macos-x86_64"

# The first compute capability of each generation of GPUs.
TURING = 75
AMPERE = 80
ADA = 89
HOPPER = 90
BLACKWELL = 100


class LoggedEnvironment(Struct, frozen=True):
    gpu: str | None = None
    driver: str | None = None
    python: str | None = None
    platform: str | None = None
    conda: bool = False  # a torch with no +cuXYZ may then be any build
    packages: dict[str, str] = {}  # distribution -> version
    container: bool = False
    site_packages: str | None = None
    embedded_python: str | None = None  # the interpreter that a portable application brings with it
    read_from: str | None = None  # the interpreter whose environment was read, if one was
    amd: bool = False  # the log shows an AMD GPU or a ROCm build, and no NVIDIA GPU
    jetson: bool = False
    wsl: bool = False  # its driver is then that of Windows
    system: dict[str, str] = {}  # `cuda` (the toolkit, as 11.6), `cudnn`, `gcc` (its major) and `glibc`

    @property
    def capability(self) -> int | None:
        """The GPU's compute capability, such as 86."""
        return gpu_order(self.gpu) if self.gpu and self.gpu != CPU else None

    @property
    def on_macos(self) -> bool:
        return (self.platform or "").startswith("macos")

    @property
    def may_be_windows(self) -> bool:
        if self.platform:
            return self.platform == WINDOWS
        return not (self.site_packages or "").startswith("/")
