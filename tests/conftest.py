"""Fixtures that all tests share. An export is slow, so each artifact is made once for the whole run."""

import functools
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU, and is skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Tests neither read the developer's settings nor fill their compile cache."""
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder  # by the workers of one run
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHCHAT_CACHE", str(shared / "cache"))
        for name in "TORCHCHAT_DEVICE", "TORCHCHAT_PRECISION", "TORCHCHAT_MODELDIR":
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A Llama of `save_tiny_llama`'s defaults, in a folder named tiny. Do not change it."""
    from tests.tiny_models import save_tiny_llama

    return save_tiny_llama(tmp_path_factory.mktemp("model") / "tiny")


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """`export`, once for each model and options. Gives the artifact's path: do not change the file."""
    from torchchat.models.artifact.routes import ROUTES
    from torchchat.runner.api import export

    @functools.cache
    def once(model, suffix, options):
        (route,) = (route for route in ROUTES if route.suffix == suffix)
        path = tmp_path_factory.mktemp("artifact") / f"tiny{suffix}"
        threads = torch.get_num_threads()
        # Each further compile worker would import torch again, on a core that another test has.
        share = max(1, threads // int(os.getenv("PYTEST_XDIST_WORKER_COUNT", "1")))
        try:
            export(model, **{f"output_{route.keyword}": path}, **dict(options), threads=share)
        finally:
            torch.set_num_threads(threads)
        return path

    return lambda model, suffix=".so", **options: once(
        model, suffix, frozenset(item for item in options.items() if item[1])
    )


@pytest.fixture(scope="session")
def tiny_artifact(exported, tiny_folder):
    """`tiny_folder`'s static fp32 export for the CPU."""
    return exported(tiny_folder, device="cpu", dtype="fp32")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
