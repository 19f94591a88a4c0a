"""Run options are declared once, and what type checkers are told agrees."""

from creche.supervisor._policy import JOB_OPTIONS, RUN_OPTIONS, JobOptions, RunOptions


def test_the_typed_dicts_name_the_declared_options():
    assert RunOptions.__optional_keys__ == RUN_OPTIONS
    assert JobOptions.__optional_keys__ == JOB_OPTIONS
