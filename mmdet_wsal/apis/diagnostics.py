"""`doctor`."""

from mmdet_wsal.runtime.doctor import CheckResult, diagnose_environment


def check_environment() -> list[CheckResult]:
    """Check the installed packages and devices. Each failed check comes with its fix."""
    return list(diagnose_environment())
