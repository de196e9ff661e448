"""Facts about Megatron and MindSpeed: releases, hook targets, flags and log lines. No torch."""
