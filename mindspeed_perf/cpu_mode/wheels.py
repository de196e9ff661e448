"""What PyPI's megatron-core wheels need before they can train, on any device."""

from __future__ import annotations

import functools
import typing
from pathlib import Path
from types import ModuleType

import wrapt

from mindspeed_perf.cpu_mode import missing_triton


@functools.lru_cache(maxsize=None)
def prepare() -> None:
    if not hasattr(typing, "override"):
        # Wheels for Python 3.11 import this 3.12 name. At run time it only marks a method.
        vars(typing)["override"] = lambda method: method
    missing_triton.tolerate()
    wrapt.register_post_import_hook(_skip_needless_build, "megatron.core.datasets.utils")


def _skip_needless_build(dataset_utils: ModuleType) -> None:
    def compile_helpers() -> None:
        """A wheel has the compiled helper, and no Makefile for the original to run."""

    if not Path(str(dataset_utils.__file__)).with_name("Makefile").exists():
        vars(dataset_utils)["compile_helpers"] = compile_helpers
