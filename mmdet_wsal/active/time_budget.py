"""Sizes a batch in reader time, and divides that time between verifying and drawing."""

import math
from dataclasses import dataclass

from mmdet_wsal.data.records import QuestionType
from mmdet_wsal.labeling.reader_pace import ReaderPace

VERIFY_FRACTION = 2 / 3  # of the budget; the rest is for drawing on the images whose suggestion was rejected
RANDOM_FRACTION = 0.1  # of the verification time


@dataclass(frozen=True)
class TimeBudget:
    minutes: float
    pace: ReaderPace
    allow_verification: bool = True

    @property
    def verify_count(self) -> int:
        """The number of suggestions that fit in the verification time."""
        return math.ceil(VERIFY_FRACTION * 60 * self.minutes / self.pace.verify_seconds)

    @property
    def random_count(self) -> int:
        """The size of the uniformly sampled part, which gives an unbiased acceptance rate."""
        return round(RANDOM_FRACTION * self.verify_count)

    @property
    def draw_count(self) -> int:
        """The number of images that fit in the budget if every one is drawn."""
        return math.ceil(60 * self.minutes / self.pace.draw_seconds)

    @property
    def is_verification_faster(self) -> bool:
        """True if an accepted suggestion costs less time, on average, than a drawn box."""
        return self.pace.verify_seconds < self.pace.acceptance_rate * self.pace.draw_seconds

    def is_filled(self, questions: list[QuestionType]) -> bool:
        """Return whether `questions`, and drawing on those that are expected to be rejected, take the whole budget."""
        verify_count = questions.count("verify")
        draw_count = len(questions) - self.pace.acceptance_rate * verify_count
        return verify_count * self.pace.verify_seconds + draw_count * self.pace.draw_seconds >= 60 * self.minutes

    def scale_patient_limit(self, max_drawn: int) -> int:
        """Return how many verifications take as long as drawing `max_drawn` images."""
        return max(max_drawn, int(max_drawn * self.pace.draw_seconds / self.pace.verify_seconds))
