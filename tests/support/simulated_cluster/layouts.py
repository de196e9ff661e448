"""Jobs that many tests start from. Using these as they are lets the tests share runs."""

from .job import Job

TWO_STAGES = "--pipeline-model-parallel-size 2"
TWO_CHUNKS = "--num-layers-per-virtual-pipeline-stage 1"
OVERLAPS = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
EXPERTS = (
    "--num-experts 2 --expert-model-parallel-size 2 --moe-router-topk 1 --moe-router-pre-softmax "
    "--moe-token-dispatcher-type alltoall --disable-bias-linear"
)

PP2 = Job(2, TWO_STAGES, steps=4)
PP2_DP2 = Job(4, TWO_STAGES)
INTERLEAVED = Job(4, f"{TWO_STAGES} {TWO_CHUNKS} {OVERLAPS}")
TP2 = Job(2, "--tensor-model-parallel-size 2 --num-layers 2", steps=4)
EP2_MOE = Job(2, f"{EXPERTS} --num-layers 2", steps=4)
