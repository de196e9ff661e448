"""How much longer each group computes than it should, step by step.

An excess is the logarithm of a time over that of its reference.
"""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.groups import by_group, group_ids, over_groups
from mindspeed_perf.analysis.job_facts import host_numbers
from mindspeed_perf.analysis.levels import lowest_so_far
from mindspeed_perf.analysis.noise import step_noise, step_noises
from mindspeed_perf.analysis.numbers import median, smallest
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind

LEAST_EXCESS = float(np.log(1.04))
_LEAST_FOR_A_STAGE, _LEAST_FOR_A_STAGE_ON_CPU = np.log(1.08), np.log(1.15)
# Among more, one group or one host does not move the median.
_FEW_GROUPS, _FEW_HOSTS = 8, 4
_FEWEST_FOR_SCATTER = 6
_FAR_QUICKER, _LATEST_STEPS = 0.12, 9


class ComputeExcess:
    """Arrays are by analysed step and group, unless they say otherwise."""

    def __init__(self, context: Context) -> None:
        self._context = context
        host = host_numbers(context.run)
        #: By group.
        self.host = group_ids(by_group(np.minimum, context.group_of, host))
        self._stage = group_ids(context.stage_of_group)
        log_ms = np.log(context.microbatch_ms * (1 + _own_loss_ms(context) / context.group_compute_ms))
        log_tokens = np.log(np.maximum(_group_tokens(context), 1))

        self.over_peers = np.zeros(log_ms.shape)
        #: By group: the excess that it takes to stand out.
        self.least = np.full(log_ms.shape[1], LEAST_EXCESS)
        healthy = np.empty((len(log_ms), self._stage.max() + 1))
        for stage in range(healthy.shape[1]):
            groups = np.flatnonzero(self._stage == stage)
            excess, healthy[:, stage] = _over_peers(log_ms[:, groups], self.host[groups])
            if len(groups) > 1:
                # More tokens take longer on any device. That is uneven data, not a slow rank.
                excess -= np.maximum(np.nan_to_num(beyond_others(log_tokens[:, groups])), 0)
            if len(groups) >= _FEWEST_FOR_SCATTER:
                # Devices of one model differ a little for good; neighbours show by how much.
                self.least[groups] = max(LEAST_EXCESS, 4 * step_noise(median(excess, axis=0)))
            self.over_peers[:, groups] = excess
        #: What its whole stage lost since it was quicker, and what the stage has always lacked.
        self.over_past, self.over_stages = self._of_whole_stages(healthy)
        self.total = self.over_peers + self.over_past + self.over_stages

    def _of_whole_stages(self, healthy: Array) -> tuple[Array, Array]:
        """A stage without peers on another host has only its past and the other stages to go by."""
        context, stage, host = self._context, self._stage, self.host
        on_one_host = over_groups(np.minimum, stage, host) == over_groups(np.maximum, stage, host)
        if healthy.shape[1] == 1 or not on_one_host.any():
            return np.zeros(self.over_peers.shape), np.zeros(self.over_peers.shape)
        least = _LEAST_FOR_A_STAGE_ON_CPU if context.on_cpu else _LEAST_FOR_A_STAGE
        quickest = _lowest_levels(healthy)
        past = _over_own_past(healthy - quickest, least)[:, stage]
        always = self._over_other_stages(quickest)
        always = np.broadcast_to(np.where(always >= least, always, 0)[stage], past.shape)
        # The ends have work beside their layers, so being slower is no fault in them alone.
        is_middle = ~np.isin(context.stage_of_group, (0, context.options.stages - 1))
        with_middle = always * over_groups(np.logical_or, host, is_middle)
        # Several devices slow down together because their host does, and then so do all of that host's.
        of_host = over_groups(np.fmin, host, (np.maximum(self.over_peers, 0) + past + with_middle).T).T
        of_host = np.where(on_one_host, np.minimum(of_host, past + with_middle), 0)
        is_alone = np.bincount(stage)[stage] == 1
        total = np.where(is_alone, np.maximum(of_host, past + always * is_middle), of_host)
        self.least[is_alone] = least
        return np.minimum(total, past), total - np.minimum(total, past)

    def _over_other_stages(self, log_ms: Array) -> Array:
        """By stage, for the same layers."""
        context = self._context
        if context.layers is None or len(context.layers) != len(log_ms):
            return np.zeros(len(log_ms))
        if not context.options.layers_are_alike:
            return np.zeros(len(log_ms))
        per_layer = log_ms - np.log(np.array(context.layers))
        others = np.array([np.delete(per_layer, stage) for stage in range(len(per_layer))])
        return np.asarray(np.nan_to_num(per_layer - _healthy_value(others)))


def _over_own_past(slowed: Array, least: float) -> Array:
    """By step and stage. Zero for a stage that was never slower than it had been by `least`."""
    slowed = slowed - _healthy_value(slowed)[:, None]  # What all stages lost is no fault of one.
    slowed -= _lowest_levels(slowed)
    return np.where((slowed >= least).any(axis=0), slowed, 0)


def _over_peers(log_ms: Array, host: Array) -> tuple[Array, Array]:
    """For one stage's groups: their excess, and by step what a healthy one takes."""
    if log_ms.shape[1] == 1:
        # Zero, and NaN where the step was not measured.
        return log_ms - log_ms, log_ms[:, 0]
    excess, hosts = beyond_others(log_ms), np.unique(host)
    if (is_quick := _quick_few(excess)).any():
        healthy = median(log_ms[:, is_quick], axis=1)
        return np.where(is_quick, excess, np.fmax(excess, log_ms - healthy[:, None])), healthy
    if not 1 < len(hosts) <= _FEW_HOSTS:
        return excess, _healthy_value(log_ms)
    by_host = np.stack([median(log_ms[:, host == each], axis=1) for each in hosts], axis=1)
    for index, each in enumerate(hosts):
        own = host == each
        other_hosts = median(np.delete(by_host, index, axis=1), axis=1)
        excess[:, own] = np.fmax(excess[:, own], log_ms[:, own] - other_hosts[:, None])
    return excess, _healthy_value(by_host)


def _quick_few(excess: Array) -> Array:
    """By group: it is far quicker than the median, always or lately. Then most of the stage is slow."""
    groups = excess.shape[1]
    usual = np.fmin(median(excess, axis=0), median(excess[-_LATEST_STEPS:], axis=0))
    is_quick = usual < -max(_FAR_QUICKER, 3 * float(median(step_noises(excess))))
    return np.asarray(is_quick & (groups > 2) & (groups <= _FEW_GROUPS * is_quick.sum()))


def beyond_others(values: Array) -> Array:
    """Each column less the median of the others."""
    count = values.shape[1]
    if count > _FEW_GROUPS:
        return np.asarray(values - median(values, axis=1)[:, None])
    medians = [median(np.delete(values, column, axis=1), axis=1) for column in range(count)]
    return np.asarray(values - np.stack(medians, axis=1))


def _healthy_value(values: Array) -> Array:
    """By row: a value that stays a healthy one even if most of the columns are slow."""
    return np.asarray(np.sort(values, axis=1)[:, (values.shape[1] - 1) // 3])


def _lowest_levels(by_step: Array) -> Array:
    return np.array([smallest(lowest_so_far(series, LEAST_EXCESS)[1]) for series in by_step.T])


def _own_loss_ms(context: Context) -> Array | float:
    """The loss function is work like any other, unless the replicas wait for each other in it."""
    if context.graph is None or (context.graph.kind == SpanKind.LOSS).any():
        return 0.0
    return np.nan_to_num(by_group(np.fmin, context.group_of, context.figure("loss_function_ms").T).T)


def _group_tokens(context: Context) -> Array:
    """Middle stages read no data, so each group gets the count of its replica."""
    by_replica = by_group(np.fmax, context.replica_of, context.figure("tokens").T)
    return np.asarray(by_replica[by_group(np.minimum, context.group_of, context.replica_of)].T)
