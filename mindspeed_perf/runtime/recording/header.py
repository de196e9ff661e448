"""What a run's header says: the host, this rank's place, the model, the versions and the arguments."""

from __future__ import annotations

import os
import platform
import socket
import sys
from typing import Any, Collection, Mapping, NamedTuple, Sequence

from mindspeed_perf import __version__
from mindspeed_perf.runtime import device, notices
from mindspeed_perf.runtime.recording import process
from mindspeed_perf.runtime.recording.settings import DIR
from mindspeed_perf.runtime.settings import Setting
from mindspeed_perf.stacks import arguments, checkout, installation, job_state, releases
from mindspeed_perf.stacks.memory_options import ALLOCATOR_VARIABLES

_AXES = {
    "tp": "tensor_model_parallel",
    "pp": "pipeline_model_parallel",
    "dp": "data_parallel",
    "cp": "context_parallel",
    "ep": "expert_model_parallel",
}
_STACK_PACKAGES = {"mindspeed": "mindspeed", "mindspeed_llm": "mindspeed_llm", "modellink": "mindspeed_llm"}


class Options(NamedTuple):
    """All that the job was told, secrets included. `arguments.recorded` chooses what may be stored."""

    values: Mapping[str, Any]
    choices: Mapping[str, Collection[Any]]


def read_options(parser: Any, config: Any) -> Options:
    """Megatron's arguments, or in a loop on megatron.core alone the model's config."""
    if job_state.arguments() is None and config is not None:
        return Options(arguments.config_values(config), arguments.config_choices(config))
    names = [*arguments.MAIN_ARGUMENTS, *getattr(job_state.arguments(), "__dict__", ())]
    values = {name: job_state.option(name) for name in names}
    if parser is not None:
        values.update(arguments.forgotten_switches(sys.argv))
    return Options(values, arguments.parser_choices(parser))


def describe(settings: Sequence[Setting], options: Options, chunks: int | None = None) -> dict[str, Any]:
    backend, megatron = device.current(), releases.installed()
    distributed = sys.modules["torch"].distributed
    met = distributed.is_available() and distributed.is_initialized()
    layout = _layout()
    chunks = chunks or options.values.get(arguments.CHUNKS) or 1
    variables = [*(setting.variable for setting in settings if setting is not DIR), *ALLOCATOR_VARIABLES]
    return {
        "rank": notices.rank(),
        "world_size": distributed.get_world_size() if met else int(os.environ.get("WORLD_SIZE") or 1),
        "host": socket.gethostname(),
        "host_memory_bytes": process.memory_limit_bytes(),
        "node": os.environ.get("GROUP_RANK"),
        "pid": os.getpid(),
        "process_start_s": process.start_time_s(os.getpid()),
        "model_name": os.path.splitext(os.path.basename(sys.argv[0] if sys.argv else ""))[0] or "model",
        "device": {
            "kind": backend.kind,
            "index": backend.index(),
            "name": backend.name() if backend.is_initialized() else None,
            "total_bytes": backend.total_bytes() if backend.is_initialized() else None,
            "uuid": backend.uuid() if backend.is_initialized() else None,
        },
        "layout": layout,
        "chunks": chunks,
        "schedule": arguments.schedule_name(options.values, layout.get("pp_size") or 1, chunks),
        "model": arguments.model_shape(options.values).to_json(),
        "versions": {
            "mindspeed_perf": __version__,
            "python": platform.python_version(),
            "torch": str(sys.modules["torch"].__version__),
            "megatron": megatron and megatron.version,
            **{name: _loaded_version(name) for name in ("torch_npu", "mindspeed")},
            "mindspeed_llm": _loaded_version("mindspeed_llm") or _loaded_version("modellink"),
            **backend.toolkit(),
        },
        "commits": _commits(megatron),
        "arguments": arguments.recorded(options.values, options.choices),
        # What the stack could be told, whether or not it was.
        "accepts": [name for name in arguments.MAIN_ARGUMENTS if hasattr(job_state.arguments(), name)],
        "settings": {variable: os.environ[variable] for variable in variables if os.environ.get(variable)},
    }


def _layout() -> dict[str, int | None]:
    getters = {
        "prev_rank": "pipeline_model_parallel_prev_rank",
        "next_rank": "pipeline_model_parallel_next_rank",
    }
    for axis, stem in _AXES.items():
        getters.update({f"{axis}_rank": f"{stem}_rank", f"{axis}_size": f"{stem}_world_size"})
    state = sys.modules.get("megatron.core.parallel_state")
    layout = {}
    for key, getter in getters.items():
        try:
            layout[key] = int(getattr(state, f"get_{getter}")())
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
            continue  # This release lacks the axis, or the job has not set it up.
    return {key: layout.get(key) for key in getters}


def _loaded_version(package: str) -> str | None:
    return installation.package_version(package) if package in sys.modules else None


def _commits(megatron: releases.Installed | None) -> dict[str, str]:
    folders = {
        name: installation.package_folder(package)
        for package, name in _STACK_PACKAGES.items()
        if package in sys.modules
    }
    # A namespace package, of which Python takes the first folder that has a core.
    for folder in () if megatron is None else megatron.folders:
        if os.path.isdir(os.path.join(folder, "core")):
            folders.setdefault("megatron", folder)
    commits = {name: checkout.commit_of(folder) for name, folder in folders.items() if folder}
    return {name: commit for name, commit in commits.items() if commit}
