"""Import this anywhere before training starts. It is the one import with a side effect."""

from mindspeed_perf import settings
from mindspeed_perf.adapter import lifecycle

if settings.VERIFY_FOLDER.read():
    from mindspeed_perf.verify import witness

    witness.attend(settings.VERIFY_FOLDER.read())

lifecycle.apply()
