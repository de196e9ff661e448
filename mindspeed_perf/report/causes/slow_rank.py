"""`slow_rank` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.slow_rank import SlowRank
from mindspeed_perf.analysis.causes.slow_rank.peer import RanksToTrace
from mindspeed_perf.analysis.causes.slow_rank.suspects import Reference
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.report.causes.description import RUN, Description, describe, who
from mindspeed_perf.report.wording import ranks_text

_REFERENCES = {
    Reference.STAGE_PEERS: "on the stage's other ranks",
    Reference.OWN_PAST: "it did before",
    Reference.OTHER_STAGES: "the same layers on the other stages",
    Reference.GROUP_PEERS: "the same work on the other ranks of its TP, CP or EP group",
}


@describe.register(SlowRank)
def _slow_rank(slow: SlowRank, finding: Finding[Any]) -> Description:
    named, members = who(finding.places), slow.group_members
    hosts = ", ".join(finding.remedy.hosts_to_check)
    factor = f"up to {slow.factor:.2f}" if slow.slow_groups > 1 else f"{slow.factor:.2f}"
    evidence = (
        f"Compute on {who(members)} takes {factor} times as long as {_REFERENCES[slow.reference]}, "
        "waits left out."
    )
    if slow.names_hosts:
        evidence += f" These are all the ranks of {hosts}."
    elif len(finding.places) < len(members):
        evidence += f" Of these, only {named} is also slow in the optimizer's update."
    elif slow.reference is Reference.GROUP_PEERS and slow.detail_step is not None:
        evidence += f" The others wait for it in their collectives, as last seen in step {slow.detail_step}."
    elif slow.names_groups and slow.detail_step is not None:
        evidence += f" In detail step {slow.detail_step}, no one rank of the group stood out."
    elif slow.names_groups:
        evidence += " Ranks of one TP, CP or EP group wait for each other, so any one may be the cause."
    if slow.from_trace:
        evidence += " A traced rank stands for any tensor-parallel peers that were not traced."
    advice = f"Check {named} for throttling, errors or another process, or move the job off that host."
    if slow.names_hosts:
        advice = f"Check {hosts} for cooling, power limits or busy cores, or move the job off it."
    if slow.may_be_routing:
        advice += " In a MoE model uneven routing can look the same, so check the experts' load first."
    to_trace = slow.to_trace if finding.continues else None
    if to_trace is not None:
        advice += _how_to_trace(to_trace)
    figures = {
        "factor": round(slow.factor, 3),
        "from_step": finding.episode.first_step,
        "hosts": list(finding.remedy.hosts_to_check),
        "devices": [place.device for place in finding.places if place.device],
    }
    title = "Slow host: " if slow.names_hosts else "Slow compute: "
    folder = None if to_trace is None else to_trace.run_folder
    return Description(title + ranks_text(finding.ranks), evidence, advice, figures, folder)


def _how_to_trace(ranks: RanksToTrace) -> str:
    """The command has the last line to itself."""
    numbers = ranks.suspects if ranks.peer is None else [*ranks.suspects, ranks.peer]
    command = f"mindspeed-perf profile {RUN} --ranks {','.join(map(str, numbers))}"
    purpose = (
        "see its kernels" if ranks.peer is None else f"compare its kernels with healthy rank {ranks.peer}"
    )
    return f" To {purpose} while the job runs:\n{command}"
