"""Console filters for mmengine's log messages. The run's log file still receives every record."""

import logging
import re

BOILERPLATE_PATTERN = re.compile(
    r"System environment:|^Config:|^Hooks will be|^Distributed training is not|^paramwise_options|^Exp name"
    r"|is skipped since its requires_grad|deprecated in future"
)
ITERATION_PATTERN = re.compile(
    r"^Iter\((train\)|val\).* eta: )|^Saving checkpoint|^Checkpoints will be|^Advance dataloader"
)


def hide_from_console(logger: logging.Logger, pattern: re.Pattern[str]) -> None:
    """Drop records that match `pattern` from the console, which is an MMLogger's first handler."""
    logger.handlers[0].addFilter(lambda record: not pattern.search(str(record.msg)))
