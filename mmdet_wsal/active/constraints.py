"""Constraints that apply to every train batch, regardless of the strategy."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from mmdet_wsal.active.blas_threads import limit_blas_to_one_thread
from mmdet_wsal.data.records import NORMAL, Dataset, Scan
from mmdet_wsal.data.scans import read_scan, sort_by_file
from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.imaging.image_similarity import compute_similarity
from mmdet_wsal.imaging.near_duplicates import MIN_SIMILARITY, find_near_duplicate_pairs, make_thumbnail
from mmdet_wsal.utils.parallel import WorkerPool

# Pool scans added to each comparison, so that a screen layout common to all images does not count as similarity.
CONTEXT_SCAN_COUNT = 64
CHUNK_SIZE = 128  # keeps the near-duplicate check linear in the number of previous scans
SEEK_COST_FRAMES = 30  # approximate number of video frames decoded per seek


class BatchConstraints:
    """Enforces a per-patient limit, and rejects frames without tissue and near-duplicates of boxed or queried scans.

    `pool` must be shuffled. Its images are read lazily, apart from a small context sample.
    """

    def __init__(self, dataset: Dataset, pool: Sequence[Scan], max_per_patient: int) -> None:
        self._dataset = dataset
        self._max_per_patient = max_per_patient
        self._patient_counts: Counter[str] = Counter()
        pool_ids = {scan.id for scan in pool}
        self.previous_scans = [
            scan for scan in dataset.split("train") if scan.id not in pool_ids and scan.label != NORMAL
        ]
        self._pixel_hashes = {scan.pixel_hash for scan in self.previous_scans}
        self._thumbnail_cache: dict[int, GrayImage] = {}
        self._tissueless_ids: set[int] = set()
        self._seek_counts: Counter[str] = Counter()
        self._clip_scans: defaultdict[str, list[Scan]] = defaultdict(list)
        for scan in pool:
            if scan.frames > 1:
                self._clip_scans[scan.path].append(scan)
        # One frame per file: otherwise a clip's frames would be mistaken for a common screen layout.
        context = list({scan.path: scan for scan in pool[:CONTEXT_SCAN_COUNT]}.values())
        self._cache_thumbnails([*self.previous_scans, *context])
        self._thumbnails = [self._thumbnail_cache[scan.id] for scan in self.previous_scans]
        self._context_thumbnails = [self._thumbnail_cache[scan.id] for scan in context]

    def is_patient_at_limit(self, patient: str) -> bool:
        return self._patient_counts[patient] >= self._max_per_patient

    def try_add_scan(self, scan: Scan) -> bool:
        """Add `scan` to the batch if it satisfies the constraints, and return whether it was added."""
        if self.is_patient_at_limit(scan.patient) or scan.pixel_hash in self._pixel_hashes:
            return False
        thumbnail = self._get_thumbnail(scan)
        if scan.id in self._tissueless_ids or self._has_near_duplicate(thumbnail):
            return False
        self._thumbnails.append(thumbnail)
        self._pixel_hashes.add(scan.pixel_hash)
        self._patient_counts[scan.patient] += 1
        return True

    def _has_near_duplicate(self, thumbnail: GrayImage) -> bool:
        previous_ids = set(map(id, self._thumbnails))

        def measure_similarity(first: GrayImage, second: GrayImage) -> float:
            # Verification dominates the cost, so skip every pair but (previous scan, this scan).
            if second is not thumbnail or id(first) not in previous_ids:
                return 0.0
            return compute_similarity(first, second, sufficient=MIN_SIMILARITY)

        context = [other for other in self._context_thumbnails if other is not thumbnail]
        chunks = (self._thumbnails[start : start + CHUNK_SIZE] for start in range(0, len(self._thumbnails), CHUNK_SIZE))
        with limit_blas_to_one_thread():
            # Last, because each thumbnail is compared with its most correlated predecessors.
            return any(find_near_duplicate_pairs([*context, *chunk, thumbnail], measure_similarity) for chunk in chunks)

    def _get_thumbnail(self, scan: Scan) -> GrayImage:
        # A clip's frames are mostly near-duplicates, so a strategy may propose all of them before one is accepted.
        # Decode the clip sequentially once its seeks have cost as much as that would.
        self._seek_counts[scan.path] += 1
        if (
            self._seek_counts[scan.path] > max(self._max_per_patient, scan.frames / SEEK_COST_FRAMES)
            and scan.path in self._clip_scans
        ):
            self._cache_thumbnails(self._clip_scans.pop(scan.path))
        return self._thumbnail_cache[scan.id] if scan.id in self._thumbnail_cache else self._read_thumbnail(scan)

    def _cache_thumbnails(self, scans: Iterable[Scan]) -> None:
        ordered = sort_by_file(scans)
        with WorkerPool() as workers:
            self._thumbnail_cache.update(
                zip((scan.id for scan in ordered), workers.map(self._read_thumbnail, ordered), strict=True)
            )

    def _read_thumbnail(self, scan: Scan) -> GrayImage:
        frame = read_scan(self._dataset, scan)
        if not frame.has_tissue:
            self._tissueless_ids.add(scan.id)
        return make_thumbnail(frame.region_pixels)
