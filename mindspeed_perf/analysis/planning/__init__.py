"""Predicts other configurations of a job from the costs that its run recorded."""
