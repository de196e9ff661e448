"""The flags by which one run of a command can change the next."""

SAVE = "--save"
EFFECTS = {
    SAVE: "every run writes checkpoints there, and may replace yours",
    "--load": "a run resumes from whatever is there, even what an earlier run saved",
    "--non-persistent-save-interval": "every run writes checkpoints, from which the next may resume",
}
