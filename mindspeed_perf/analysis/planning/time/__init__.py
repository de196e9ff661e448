"""The step time of another configuration: its schedule, run with the costs that the job recorded."""

from mindspeed_perf.analysis.planning.time.layers import ModelCosts, PartCost
from mindspeed_perf.analysis.planning.time.model import TimeModel, TimeNote

__all__ = ["ModelCosts", "PartCost", "TimeModel", "TimeNote"]
