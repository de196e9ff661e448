"""Import this anywhere before training starts. It is the one import with a side effect."""

from mindspeed_perf.runtime import session, settings

if settings.VERIFY_FOLDER.read():
    from mindspeed_perf.verify import witness

    witness.attend(settings.VERIFY_FOLDER.read())

session.apply()
