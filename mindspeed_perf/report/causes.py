"""Each cause in words, and its evidence under the keys that JSON has for it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Sequence

from mindspeed_perf.analysis.causes.bubble import Bubble, Change
from mindspeed_perf.analysis.causes.data_wait import DataWait
from mindspeed_perf.analysis.causes.expert_imbalance import ExpertImbalance
from mindspeed_perf.analysis.causes.gc_pause import GC_SETTING, GcPause
from mindspeed_perf.analysis.causes.memory_pressure import MemoryPressure
from mindspeed_perf.analysis.causes.sequence_imbalance import SequenceImbalance
from mindspeed_perf.analysis.causes.slow_link import SlowLink
from mindspeed_perf.analysis.causes.slow_rank import SlowRank
from mindspeed_perf.analysis.causes.slow_rank.suspects import Reference
from mindspeed_perf.analysis.causes.stage_imbalance import AdvisedSplit, NoSplit, StageImbalance
from mindspeed_perf.analysis.finding import Evidence, Finding, hosts_of
from mindspeed_perf.analysis.numbers import float_or_none
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.report.plural import plural
from mindspeed_perf.report.wording import ranks_text
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.stacks import launch_options as flags
from mindspeed_perf.stacks.expert_balancing import Method

_MOST_HOSTS = _MOST_LAYERS = 4
_TRANSFERS = {"pp": "Pipeline transfers between", "dp": "Gradient syncs among"}
_BALANCING = {
    Method.BALANCING_LOSS: "add a balancing loss with {}",
    Method.STRONGER_LOSS: "raise {}",
    Method.DEVICE_LOSS: "balance the devices with a higher {}",
    Method.EXPERT_BIAS: "steer the router without a loss with {}",
    Method.FASTER_BIAS: "raise {}",
    Method.CAPACITY: "drop a full expert's extra tokens with {}",
    Method.MOVE_EXPERTS: "move experts between ranks with {}",
    Method.COPY_HOT_EXPERTS: "copy the busiest experts to other ranks with {}",
}
_REFERENCES = {
    Reference.STAGE_PEERS: "on the stage's other ranks",
    Reference.OWN_PAST: "it did before",
    Reference.OTHER_STAGES: "the same layers on the other stages",
    Reference.GROUP_PEERS: "the same work on the other ranks of its TP, CP or EP group",
}


class Description(NamedTuple):
    title: str
    evidence: str
    advice: str
    figures: Json


@functools.singledispatch
def describe(evidence: Evidence, finding: Finding[Any]) -> Description:
    raise NotImplementedError(f"the cause {evidence.cause} has no wording")


def _who(places: Sequence[Rank]) -> str:
    """Ranks with their hosts, and for a single rank its device."""
    where = list(hosts_of(places))
    if len(where) > _MOST_HOSTS:
        where[_MOST_HOSTS:] = ["..."]
    if len(places) == 1 and where:
        where.append(places[0].device)
    return ranks_text([place.rank for place in places]) + (f" ({', '.join(where)})" if where else "")


@describe.register(SlowRank)
def _slow_rank(slow: SlowRank, finding: Finding[Any]) -> Description:
    who, members = _who(finding.places), slow.group_members
    factor = f"up to {slow.factor:.2f}" if slow.slow_groups > 1 else f"{slow.factor:.2f}"
    when = "in all analysed steps" if slow.in_all_steps else f"from step {slow.from_step}"
    evidence = (
        f"Compute on {_who(members)} takes {factor} times as long as {_REFERENCES[slow.reference]}, "
        f"{when}, waits left out."
    )
    if len(finding.places) < len(members):
        evidence += f" Of these, only {who} is also slow in the optimizer's update."
    elif slow.reference is Reference.GROUP_PEERS:
        evidence += f" The others wait for it in their collectives, as last seen in step {slow.detail_step}."
    elif slow.names_groups and slow.detail_step is not None:
        evidence += f" In detail step {slow.detail_step}, no one rank of the group stood out."
    elif slow.names_groups:
        evidence += " Ranks of one TP, CP or EP group wait for each other, so any one may be the cause."
    if slow.from_trace:
        evidence += " A traced rank stands for any tensor-parallel peers that were not traced."
    advice = f"Check {who} for throttling, errors or another process, or move the job off that host."
    if slow.may_be_routing:
        advice += " In a MoE model uneven routing can look the same, so check the experts' load first."
    figures = {
        "factor": round(slow.factor, 3),
        "from_step": slow.from_step,
        "hosts": list(finding.remedy.hosts_to_check),
        "devices": [place.device for place in finding.places if place.device],
    }
    return Description(f"Slow compute: {ranks_text(finding.ranks)}", evidence, advice, figures)


@describe.register(ExpertImbalance)
def _expert_imbalance(uneven: ExpertImbalance, finding: Finding[Any]) -> Description:
    layers = [f"{layer} ({load:.2f})" for layer, load in uneven.layers[:_MOST_LAYERS]]
    if len(uneven.layers) > _MOST_LAYERS:
        layers.append(f"... ({len(uneven.layers)} in all)")
    whose = (
        f"the experts on {_who(finding.places)}" if uneven.has_busiest_ranks else "the busiest rank's experts"
    )
    evidence = (
        f"In step {uneven.last_step}, {whose} get {uneven.load:.2f} times the EP group's mean of tokens, "
        f"in {plural('layer', len(uneven.layers))} {', '.join(layers)}. The other ranks wait."
    )
    if not uneven.has_busiest_ranks:
        evidence += f" Which rank that is varies; most often it is among {_who(finding.places)}."
    if uneven.first_step == uneven.last_step:
        evidence += " One detail step cannot tell whether that changes."
    else:
        trend = {True: "is growing", False: "is not getting worse", None: "may be growing"}[uneven.growing]
        evidence += f" It {trend}: it was {uneven.first_load:.2f} in step {uneven.first_step}."
    if uneven.gain_on_healthy_devices is not None:
        evidence += (
            f" Once the slow rank is fixed, even routing would save {uneven.gain_on_healthy_devices:.0%}."
        )
    options = [_BALANCING[option.method].format(" ".join(option.words)) for option in uneven.options]
    advice = f"Balance the routing: {'; or '.join(options)}. " if options else "Balance the routing. "
    advice += "A change to the router changes what the model learns, so watch the loss."
    figures = {
        "load": float_or_none(uneven.load, 3),
        "layers": [layer for layer, _ in uneven.layers],
        "layer_loads": [float_or_none(load, 3) for _, load in uneven.layers],
        "growing": uneven.growing,
        "first_load": float_or_none(uneven.first_load, 3),
    }
    return Description(f"Uneven expert load: {ranks_text(finding.ranks)}", evidence, advice, figures)


@describe.register(StageImbalance)
def _stage_imbalance(heavy: StageImbalance, finding: Finding[Any]) -> Description:
    evidence = (
        f"Stage {finding.stage} computes for {max(heavy.compute_ms):,.1f} ms a step, "
        f"{heavy.factor:.2f} times the others' mean."
    )
    if heavy.one_replica:
        evidence += " It has one replica, so a device that was slow from the start would look the same."
    if heavy.may_be_routing:
        evidence += " Uneven routing to experts could also explain it."
    if heavy.even_gain_fraction is not None:
        evidence += f" Perfectly even stages would save {heavy.even_gain_fraction:.0%}."
    figures: Json = {
        "compute_ms": [round(ms, 3) for ms in heavy.compute_ms],
        "even_gain_fraction": float_or_none(heavy.even_gain_fraction, 4),
    }
    if isinstance(heavy.advised, AdvisedSplit):
        figures.update(layers=list(heavy.layers or ()), advised_layers=list(heavy.advised.split.layers))
        if heavy.advised.some_did_not_fit:
            evidence += " Splits that might not fit in memory were left out."
        if not heavy.layers_are_alike:
            evidence += " The layers differ in cost, so the split is a first try with no estimated gain."
    return Description(
        f"Heavy stage: stage {finding.stage}", evidence, _split_advice(heavy, finding), figures
    )


def _split_advice(heavy: StageImbalance, finding: Finding[Any]) -> str:
    stage, remedy, flag = f"stage {finding.stage}", finding.remedy, heavy.placement_flag
    convert = " Convert the checkpoint to the new split first." if remedy.convert_checkpoint else ""
    if heavy.advised is NoSplit.TRACE_WITHOUT_LAYERS:
        return (
            f"Move layers off {stage}. The trace does not say how many layers there are, "
            "so the estimated gain is for perfectly even stages."
        )
    if heavy.advised is NoSplit.LAYERS_UNKNOWN:
        how = f" by changing {flag}" if flag else ""
        return f"Move layers off {stage}{how}.{convert}"
    if heavy.advised is NoSplit.NO_FLAG_SUITS:
        how = flag or "a release that allows uneven stages"
        return f"Give {stage} fewer layers, with {how}; no split flag suits this launch.{convert}"
    if isinstance(heavy.advised, NoSplit):
        fits = "fits in the memory of the stages that would gain layers"
        need = fits if heavy.advised is NoSplit.NONE_FITS else "is better"
        return f"No whole-layer split that the stack accepts {need}. Lighten {stage}'s other work."
    instead = f" in place of {' and '.join(remedy.flags.remove)}" if remedy.flags.remove else ""
    return f"Pass {' '.join(remedy.flags.add)}{instead}.{convert}"


@describe.register(SequenceImbalance)
def _sequence_imbalance(uneven: SequenceImbalance, finding: Finding[Any]) -> Description:
    evidence = (
        f"Microbatches differ in cost by {uneven.variation:.0%}, and a long forward comes with a long "
        f"backward (correlation {uneven.correlation:.2f}), as sequences of uneven length do."
    )
    advice = "Pack sequences to equal cost, or balance them over microbatches and replicas by squared length."
    if uneven.has_experts:
        advice += " In a MoE model uneven routing can look the same."
    figures = {"variation": round(uneven.variation, 4), "correlation": round(uneven.correlation, 4)}
    return Description("Uneven microbatches", evidence, advice, figures)


@describe.register(DataWait)
def _data_wait(wait: DataWait, finding: Finding[Any]) -> Description:
    evidence = (
        f"On {_who(finding.places)} the device waits up to {wait.wait_ms:,.1f} ms a step for the loader."
    )
    workers = "Add loader workers"
    if wait.loader_workers is not None:
        workers = f"Raise {flags.LOADER_WORKERS_FLAG} from {wait.loader_workers}"
    advice = f"{workers}, tokenize ahead of time, or move the data to faster storage."
    if wait.others_wait_less:
        advice += " Other ranks wait far less, so check these hosts' disks and free cores first."
    figures = {"wait_ms": round(wait.wait_ms, 3), "hosts": list(hosts_of(finding.places))}
    return Description(f"Waiting for data: {ranks_text(finding.ranks)}", evidence, advice, figures)


@describe.register(GcPause)
def _gc_pause(pause: GcPause, finding: Finding[Any]) -> Description:
    if pause.aligned:
        when = "on all ranks in the same steps"
    else:
        when = "often" if pause.single_rank else "at moments of their own, and all others wait each time"
    if finding.remedy.setting:
        setting = "=".join(finding.remedy.setting)
        advice = f"Set {setting}, so that all ranks collect in the same steps, seldom and briefly."
    elif not pause.aligned:
        advice = f"Something collects beside {flags.MANUAL_GC_FLAG}: "
        advice += "look for gc.collect() and gc.enable() in the script."
    elif pause.scheduled_by_megatron:
        advice = f"Collect less often: raise {flags.MANUAL_GC_INTERVAL_FLAG}."
    else:
        advice = (
            f"Collect less often: raise {GC_SETTING}." if pause.scheduled_by_us else "Collect less often."
        )
    evidence = f"Ranks collect garbage {when}; the longest total in one step was {pause.longest_ms:,.0f} ms."
    figures = {"longest_ms": round(pause.longest_ms, 3), "together": round(pause.together, 3)}
    return Description("Garbage collection", evidence, advice, figures)


@describe.register(MemoryPressure)
def _memory_pressure(memory: MemoryPressure, finding: Finding[Any]) -> Description:
    facts = []
    if memory.cleaning_ms is not None:
        facts.append(f"cleaning takes up to {memory.cleaning_ms:,.1f} ms a step")
    if memory.retries_recur:
        facts.append(f"the allocator flushed its cache and retried {memory.alloc_retries} times")
    if memory.filled_fraction_there > 0:
        facts.append(f"tensors fill {memory.filled_fraction_there:.0%} of the device at their peak")
    stages = sorted({place.stage for place in finding.places})
    evidence = f"On {plural('stage', len(stages))} {', '.join(map(str, stages))}, {' and '.join(facts)}."
    if finding.remedy.setting:
        setting = "=".join(finding.remedy.setting)
        advice = f"The job is not short of memory, so set {setting}, or auto on a large device."
    else:
        advice = (
            f"Free memory there: recompute more, lower {flags.MICRO_BATCH_FLAG} or give the stage fewer "
            "layers. If much is reserved but not allocated, set expandable_segments:True in the "
            "allocator's settings."
        )
    figures = {
        "alloc_retries": memory.alloc_retries,
        "filled_fraction": round(memory.filled_fraction, 4),
        "stages": stages,
    }
    where = "" if finding.stage is None else f": stage {finding.stage}"
    return Description(f"Memory pressure{where}", evidence, advice, figures)


@describe.register(SlowLink)
def _slow_link(link: SlowLink, finding: Finding[Any]) -> Description:
    what = _TRANSFERS.get(link.axis, f"A step's {link.axis.upper()} collectives among")
    evidence = (
        f"{what} {_who(link.slowest)} take {link.factor * link.normal_ms:,.1f} ms once all sides are there, "
        f"against {link.normal_ms:,.1f} ms {'earlier in the run' if link.against_own_past else 'elsewhere'}."
    )
    if link.slow_paths > 1:
        evidence += f" In all, {link.slow_paths} links are slow."
    advice = (
        f"Test the network or interconnect between {_who(finding.places)}, or move the job off those hosts."
    )
    figures = {
        "factor": round(link.factor, 2),
        "group": link.axis,
        "hosts": list(finding.remedy.hosts_to_check),
    }
    return Description(f"Slow link: {ranks_text(finding.ranks)}", evidence, advice, figures)


@describe.register(Bubble)
def _bubble(bubble: Bubble, finding: Finding[Any]) -> Description:
    advised, schedule = bubble.advised, bubble.advised.schedule
    evidence = (
        f"By the formula, {schedule.stages} stages with {bubble.microbatches} microbatches are idle for "
        f"{bubble.bubble_fraction:.1%} of the schedule, "
        f"and for {advised.bubble_fraction:.1%} after the change."
    )
    how = f" with {' '.join(advised.flags.add)}" if advised.flags.add else ""
    if advised.change is Change.MORE_CHUNKS:
        convert = ", and convert the checkpoint" if finding.remedy.convert_checkpoint else ""
        advice = (
            f"Interleave {schedule.chunks} chunks{how}{convert}. It adds transfers and needs more memory."
        )
    elif advised.change is Change.SMALLER_MICROBATCHES:
        advice = f"Run {advised.microbatches} microbatches{how}. Smaller ones may compute less efficiently."
    else:
        advice = f"Run {advised.microbatches} microbatches a step{how}, if training allows; "
        advice += "the gain is per sample."
    figures = {
        "bubble_fraction": round(bubble.bubble_fraction, 4),
        "microbatches": advised.microbatches,
        "chunks": schedule.chunks,
    }
    return Description("Pipeline bubble (by design)", evidence, advice, figures)
