"""Judges `mindspeed-perf plan` on the simulated cluster: predict, apply the printed flags, train again."""
