"""The settings that a plan can change, and the flags and rules that each stack has for them."""
