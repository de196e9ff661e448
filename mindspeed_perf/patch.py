"""Import this anywhere before training starts. It is the one import with a side effect."""

from mindspeed_perf.adapter import lifecycle

lifecycle.apply()
