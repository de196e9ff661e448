"""The stand-ins compute what they replace, and appear only for the stacks that need them."""

import textwrap

import pytest
import torch

from mindspeed_perf.cpu_mode.stand_ins import apex, operators, transformer_engine
from tests.support.launch import run_python

NEW_MEGATRON = {"megatron/core/__init__.py": "", "megatron/core/num_microbatches_calculator.py": ""}
OLD_MEGATRON = {
    "megatron/core/__init__.py": "import amp_C, apex.optimizers, fused_layer_norm_cuda\n"
    "import transformer_engine.pytorch"
}
OLD_MINDSPEED = {
    "mindspeed/__init__.py": "import acl, torchair\nfrom torch_npu.contrib import transfer_to_npu"
}
MINDSPEED = {**OLD_MINDSPEED, "mindspeed/features_manager/megatron_basic/__init__.py": ""}
PRELUDE = """\
import sys
from importlib.util import find_spec
from mindspeed_perf.cpu_mode import stand_ins

def provided():
    names = ["acl", "amp_C", "apex", "torch_npu", "torchair", "transformer_engine"]
    return [name for name in names if "stand-in" in (getattr(sys.modules.get(name), "__doc__", None) or "")]

stand_ins.install()
stand_ins.install()
"""


@pytest.fixture
def output_of(tmp_path):
    """Run code in a new process, after install(), with the given files as its upstream packages."""

    def run(files, code):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        result = run_python(PRELUDE + textwrap.dedent(code), env={"PYTHONPATH": tmp_path}, warm=True)
        return result.check().output.splitlines()

    return run


@pytest.mark.slow
def test_new_megatron_gets_nothing_even_when_libraries_probe_for_ascend(output_of):
    code = """
        import megatron.core
        print(find_spec("torch_npu"), find_spec("mindspeed"), provided())
    """
    assert output_of(NEW_MEGATRON, code) == ["None None []"]


@pytest.mark.slow
@pytest.mark.parametrize("home", ["megatron", "megatron.legacy"])
def test_old_megatron_gets_nvidias_libraries_and_builds_no_kernels(output_of, home):
    kernels = {f"{home.replace('.', '/')}/fused_kernels.py": "def load(args):\n    raise OSError('no nvcc')"}
    code = f"""
        print(provided())
        import megatron.core
        from importlib.metadata import version
        from {home} import fused_kernels
        fused_kernels.load(None)
        print(provided())
        print(version("transformer-engine"))
    """
    expected = ["[]", "['amp_C', 'apex', 'transformer_engine']", "1.0.0+cpu.stand.in"]
    assert output_of({**OLD_MEGATRON, **kernels}, code) == expected


@pytest.mark.slow
@pytest.mark.parametrize("first", ["mindspeed", "torch_npu"])
def test_mindspeed_gets_an_npu_library_that_claims_no_npu(output_of, first):
    code = f"""
        import {first}
        import mindspeed, megatron.core, torch, torch_npu
        tensor = torch.ones(2)
        print(provided())
        print(torch.npu is torch_npu.npu, torch.npu.is_available(), tensor.npu() is tensor)
    """
    assert output_of({**NEW_MEGATRON, **MINDSPEED}, code) == [
        "['acl', 'torch_npu', 'torchair']",
        "True False True",
    ]


@pytest.mark.slow
def test_old_mindspeed_gets_apex_too_but_keeps_its_own_transformer_engine(output_of):
    files = {**OLD_MINDSPEED, "megatron/core/__init__.py": ""}
    expected = ["['acl', 'amp_C', 'apex', 'torch_npu', 'torchair']"]
    assert output_of(files, "import mindspeed, megatron.core; print(provided())") == expected


@pytest.mark.slow
def test_the_oldest_mindspeed_loads_its_operator_builders_and_is_refused_a_graph(output_of):
    code = """
        import mindspeed, os
        print(os.path.exists(os.environ["ASCEND_HOME_PATH"]))
        from torchair.ge_concrete_graph import fx2ge_converter, ge_apis, ge_graph
        print(fx2ge_converter.register_fx_node_ge_converter("operator")(len) is len, ge_graph.Tensor)
        try:
            ge_graph.get_default_ge_graph()
        except ValueError as error:
            print(error)
    """
    expected = ["False", "True <class 'object'>", "Ascend's graph mode does not run in CPU mode"]
    assert output_of(OLD_MINDSPEED, code) == expected


@pytest.mark.slow
def test_mindspeeds_kernels_are_not_compiled_and_name_themselves_when_called(output_of):
    builder = "class MindSpeedOpBuilder:\n    name = 'gmm'\n    def load(self): raise SystemExit('compiled')"
    code = """
        from mindspeed.op_builder.builder import MindSpeedOpBuilder
        kernel = MindSpeedOpBuilder().load().npu_gmm
        try:
            kernel(1)
        except ValueError as error:
            print(error)
    """
    (line,) = output_of({**OLD_MINDSPEED, "mindspeed/op_builder/builder.py": builder}, code)
    assert "gmm.npu_gmm does not run in CPU mode" in line


@pytest.mark.slow
def test_mindspeed_llms_fsdp2_backend_gets_an_index_for_the_current_device(output_of):
    merge = """
        import torch, types
        def set_accelerator_compatible(backend):
            torch.accelerator = types.SimpleNamespace(current_device=backend.current_device)
    """
    code = """
        import torch
        from mindspeed_llm.fsdp2.utils.device import set_accelerator_compatible
        torch.cuda.current_device = lambda: torch.device("cpu")  # As in CPU mode.
        set_accelerator_compatible(torch.cuda)
        print(torch.device("cpu", torch.accelerator.current_device()))
    """
    files = {**MINDSPEED, "mindspeed_llm/fsdp2/utils/device.py": textwrap.dedent(merge)}
    assert output_of(files, code) == ["cpu:0"]


def test_the_multi_tensor_norm_covers_every_tensor():
    flag = torch.zeros(1, dtype=torch.int)
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([[12.0]], dtype=torch.bfloat16)]
    total, each = apex.multi_tensor_applier(apex.multi_tensor_l2norm, flag, [tensors], True)
    assert (total.tolist(), each.tolist(), flag.item()) == ([13.0], [5.0, 12.0], 0)


def test_multi_tensor_scaling_converts_and_flags_overflow():
    flag = torch.zeros(1, dtype=torch.int)
    source, destination = torch.tensor([2.0, float("inf")]), torch.zeros(2, dtype=torch.bfloat16)
    apex.multi_tensor_applier(apex.multi_tensor_scale, flag, [[source], [destination]], 0.25)
    assert (destination.tolist(), flag.item()) == ([0.5, float("inf")], 1)


@pytest.mark.parametrize("zero_centered_gamma", [False, True])
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_the_norms_match_torchs(name, zero_centered_gamma):
    if not hasattr(torch.nn, name):
        pytest.skip(f"this torch has no {name} to compare with")
    ours = getattr(transformer_engine, name)(8, eps=1e-3, zero_centered_gamma=zero_centered_gamma)
    torchs = getattr(torch.nn, name)(8, eps=1e-3)
    hidden = torch.linspace(-1, 3, 24).reshape(3, 8)
    for norm in (ours, torchs):
        norm(hidden).pow(3).sum().backward()
    torch.testing.assert_close(ours(hidden), torchs(hidden))
    torch.testing.assert_close(ours.weight.grad, torchs.weight.grad)


def test_swiglu_gates_the_second_half_with_the_first():
    result = operators.swiglu(torch.tensor([[0.0, 1.0, 5.0, 2.0]]))
    torch.testing.assert_close(result, torch.tensor([[0.0, 2 * 0.7310586]]))


def test_adam_w_steps_match_torchs():
    theirs = torch.nn.Parameter(torch.linspace(-1, 1, 5))
    optimizer = torch.optim.AdamW([theirs], lr=0.1, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.2)
    state = (theirs.detach().clone(), torch.zeros(5), torch.zeros(5))
    for done in range(3):
        theirs.grad = torch.linspace(-2, 3, 5) + done
        optimizer.step()
        operators.apply_adam_w(
            0.9**done, 0.95**done, 0.1, 0.2, 0.9, 0.95, 1e-3, theirs.grad, None, False, False, out=state
        )
        torch.testing.assert_close(state[0], theirs.detach())
