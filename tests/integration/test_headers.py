"""The header of real `pretrain()`: complete, free of secrets, and the same for one job at any time."""

import json

import pytest

from mindspeed_perf.schema.model_shape import ModelShape
from tests.support.launch import pretrain
from tests.support.runs import lines

pytestmark = pytest.mark.slow

PRIVATE = (
    "--save s3cret-ckpt --load s3cret-ckpt --save-interval 2 --exit-interval 2 --ckpt-format torch "
    "--wandb-exp-name s3cret --one-logger-project s3cret --data-cache-path s3cret-cache --kv-channels 16"
)


@pytest.mark.parametrize("version", ["0.17.1", "0.21.0"])
def test_a_resumed_job_has_the_same_arguments_and_none_is_private(tmp_path, version):
    for _ in range(2):
        pretrain(tmp_path, PRIVATE, megatron=version, nproc=1).check()
    (folder,) = (tmp_path / "mindspeed_perf_runs").iterdir()
    assert [line["step"] for line in lines(folder)] == [1, 2, 3, 4]
    first, resumed = {header["launch"]: header for header in lines(folder, "run")}.values()
    stored = resumed["arguments"]
    assert first["arguments"] == stored and len(stored) > 400
    assert (stored["kv_channels"], stored["masked_softmax_fusion"]) == (16, False)
    # An enum, a torch type, and a choice that only the parser knows of.
    choices = [stored[name] for name in ("attention_backend", "params_dtype", "timing_log_option")]
    assert choices == ["auto", "torch.float32", "minmax"]
    assert "s3cret" not in json.dumps(first) and "/" not in json.dumps(first) and "rank" not in stored
    shape = ModelShape.from_header(resumed)
    assert (shape.num_layers, shape.kv_channels, shape.num_query_groups, shape.num_experts) == (4, 16, 4, 0)
    assert shape.padded_vocab_size == 256
