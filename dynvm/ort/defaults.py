"""The settings that hold for all of a process's sessions."""

import operator

WARNING = 2  # ONNX Runtime's level for the only messages that dynvm has


class _Defaults:
    severity: int = WARNING
    seed: int | None = None


DEFAULTS = _Defaults()


def set_default_logger_severity(*args: int, **kwargs: int) -> None:
    """Takes a level. Above 2, sessions that have no `log_severity_level` of their own give no warnings."""
    (level,) = *args, *kwargs.values()
    DEFAULTS.severity = operator.index(level)


def set_seed(seed: int, /) -> None:
    """In the sessions that are made afterwards, random operators without a seed of their own follow this one."""
    DEFAULTS.seed = operator.index(seed)
