"""The environment variables that a worker starts with. Its libraries read them as they load."""

import os

# With these, a shell could give float32 products fewer digits, which would fail an audit.
_REDUCED_PRECISION_SWITCHES = (
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "DNNL_DEFAULT_FPMATH_MODE",
)
# Each pass frees what the next one needs. glibc would hand it back, to be faulted in page by page.
_ALLOCATOR = {"arena_max": 1, "mmap_threshold": 2**25, "trim_threshold": 2**31, "hugetlb": 1}
# oneDNN keeps half a megabyte for each shape of product, and each pass has shapes of its own.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "32"}


def worker_environment() -> dict[str, str]:
    """Build the environment for any worker: offline, and at full float32 precision."""
    environment = {
        name: value for name, value in os.environ.items() if name not in _REDUCED_PRECISION_SWITCHES
    }
    # The worker reads only folders that the node has checked; it must never fetch anything.
    environment |= {"HF_HUB_OFFLINE": "1", "OPENBLAS_NUM_THREADS": "1", "NVIDIA_TF32_OVERRIDE": "0"}
    # Threads that spin while they wait starve the other workers on the machine.
    environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    return environment


def training_environment() -> dict[str, str]:
    """Build the same with allocator and cache settings that suit pass after pass."""
    tunables = ":".join(f"glibc.malloc.{name}={value}" for name, value in _ALLOCATOR.items())
    return {"GLIBC_TUNABLES": tunables} | _KERNEL_CACHES | worker_environment()
