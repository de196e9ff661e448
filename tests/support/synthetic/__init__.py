"""The parts of tests.support.synthetic_job."""
