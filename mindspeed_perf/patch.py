"""Import this anywhere before training starts. It is the one import with a side effect."""

from mindspeed_perf.runtime import session, settings

if settings.VERIFY_FOLDER.read():
    from mindspeed_perf.verify.rank_report import report_to_verify

    report_to_verify(settings.VERIFY_FOLDER.read())

session.apply()
