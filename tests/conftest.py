import functools
import gc
import os
import shutil

# Set before the libraries load. Tests run two at a time, and must neither reach the network nor a user's cache.
os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
os.environ |= {"TOKENIZERS_PARALLELISM": "false", "WANDB_ERROR_REPORTING": "false"}
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

import docstring_parser
import pytest
import tiny
import torch
from hypothesis import settings

if HAS_GPU := torch.cuda.is_available():
    torch.cuda.init()  # before any test changes CUDA_VISIBLE_DEVICES

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


# Each command would read the same docstrings for its help again.
docstring_parser.parse_from_object = functools.cache(docstring_parser.parse_from_object)


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no worker is left alone with it."""
    items.sort(key=lambda item: "the_doctor_passes" not in item.name)


def pytest_runtest_setup():
    """Each freeing of a model collects garbage, which would walk the libraries' million objects every time."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """Tests marked `gpu` run on one if there is one. The others expect the CPU's exact numbers, and see none."""
    before = os.environ.copy()
    if HAS_GPU and request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(tiny, "DEVICE", torch.device("cuda", 0))
    else:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    monkeypatch.chdir(tmp_path)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models(kind, **config)` is the folder of a tiny random model, made once."""
    folders = {}

    def folder(kind="llama", **options):
        key = kind, repr(options)
        if key not in folders:
            folders[key] = tiny.save_model(tmp_path_factory.mktemp(kind), kind, **options)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def llama(models):
    return models("llama")
