import os

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run many more cases, with XLA's default code generation")
    parser.addoption("--platform", choices=["cuda", "tpu"], help="the compiler that tests/accelerators are run on")


def quick_flags():
    """Most of a test's time goes to generating machine code for tiny arrays, so ask XLA to take less care over it."""
    flags = [
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
    ]
    if jax.__version_info__ < (0, 11):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    return " ".join(flags)


def pytest_configure(config):
    if not config.getoption("--thorough") and not config.getoption("--platform"):
        os.environ.setdefault("XLA_FLAGS", quick_flags())


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")
