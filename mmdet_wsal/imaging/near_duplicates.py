"""Near-duplicate detection in two stages.

Candidates are found by the correlation of 16×16 features, in O(n log n) time with random projection trees.
Each candidate pair is then verified on aligned detail, which scans that only share an outline fail.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.imaging.image_similarity import compute_similarity

Indices = NDArray[np.intp]
SimilarityFunction = Callable[[GrayImage, GrayImage], float]

THUMBNAIL_SIZE = 64
MIN_SIMILARITY = 0.45  # BUSI's copies score over 0.5, and the different liver scans that were checked under 0.4
_FEATURE_SIZE = 16
_MAX_CANDIDATES = 6  # per image, which bounds the number of verifications
_MIN_CORRELATION = 0.7  # unrelated ultrasound images stay under 0.6
_MIN_RESIDUAL_CORRELATION = 0.9  # after a large group's median is subtracted
_MIN_CINE_CORRELATION = 0.99  # between frames of one cine
_LARGE_GROUP_SIZE = 16
_MAX_BACKGROUND_LEVEL = 3
_LEAF_SIZE = 512
_TREE_COUNT = 16


class NearDuplicatePair(NamedTuple):
    first: int  # indices of the thumbnails
    second: int
    similarity: float  # from `MIN_SIMILARITY` to 1


def make_thumbnail(image: GrayImage) -> GrayImage:
    """Downsample to `THUMBNAIL_SIZE`², inpainting the black background so that sector shapes don't correlate."""
    from scipy import ndimage

    small = Image.fromarray(image).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX)
    pixels = np.asarray(small, dtype=np.float32)
    # Erosion removes dim edge pixels and text.
    tissue = ndimage.minimum_filter(pixels, 3, mode="nearest") > _MAX_BACKGROUND_LEVEL
    if 0.1 < tissue.mean() < 0.95:
        # Inpaint by normalized convolution.
        blurred, weight = ndimage.gaussian_filter(np.stack([pixels * tissue, tissue]), (0, 4, 4))
        pixels = np.where(tissue, pixels, (blurred + 1e-3 * pixels[tissue].mean()) / (weight + 1e-3))
    return pixels.round().astype(np.uint8)


def group_near_duplicates(thumbnails: Sequence[GrayImage]) -> Indices:
    """Return a group ID (N,) per thumbnail. Rescaled, recompressed, annotated and mirrored copies share an ID."""
    pairs = list(_iter_verified_pairs(thumbnails, partial(compute_similarity, sufficient=MIN_SIMILARITY)))
    return label_connected_components(len(thumbnails), [pair.first for pair in pairs], [pair.second for pair in pairs])


def find_near_duplicate_pairs(
    thumbnails: Sequence[GrayImage], measure_similarity: SimilarityFunction = compute_similarity
) -> list[NearDuplicatePair]:
    """Return pairs that connect the groups of `group_near_duplicates`: k - 1 pairs for a group of k."""
    return list(_iter_verified_pairs(thumbnails, measure_similarity))


def _iter_verified_pairs(
    thumbnails: Sequence[GrayImage], measure_similarity: SimilarityFunction
) -> Iterator[NearDuplicatePair]:
    from scipy.cluster.hierarchy import DisjointSet

    if len(thumbnails) < 2:
        return
    features = _compute_features(thumbnails)
    groups = _group_candidates(features)
    order = np.argsort(groups, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        if len(members) < 2:
            continue
        verified = DisjointSet(members.tolist())
        for first, second in members[_rank_candidate_pairs(features[members])].tolist():
            if not verified.connected(first, second):
                similarity = measure_similarity(thumbnails[first], thumbnails[second])
                if similarity >= MIN_SIMILARITY:
                    verified.merge(first, second)
                    yield NearDuplicatePair(first, second, similarity)


def _compute_features(thumbnails: Sequence[GrayImage]) -> NDArray[np.float32]:
    """Return (N, 16, 16) features of the coarse structure."""
    from scipy.ndimage import gaussian_filter

    # Downsample each axis with a triangle filter.
    size = len(thumbnails[0])
    source_positions = (np.arange(size, dtype=np.float32) + 0.5) * _FEATURE_SIZE / size - 0.5
    weights = (1 - np.abs(source_positions - np.arange(_FEATURE_SIZE, dtype=np.float32)[:, None])).clip(min=0)
    weights /= weights.sum(1, keepdims=True)
    chunks = (thumbnails[start : start + _LEAF_SIZE] for start in range(0, len(thumbnails), _LEAF_SIZE))
    pixels = np.concatenate([weights @ np.array(chunk, dtype=np.float32) @ weights.T for chunk in chunks])
    # The high-pass filter and the row means remove the tissue layers and attenuation that all scans share.
    # tanh limits the influence of bright text.
    features = pixels - gaussian_filter(pixels, (0, 2, 2))
    return np.asarray(np.tanh((features - features.mean(axis=2, keepdims=True)) / 8))


def _rank_candidate_pairs(features: NDArray[np.float32]) -> Indices:
    """Return (M, 2) index pairs of each image and its most correlated predecessors, by descending correlation.

    Predecessors, because the plain nearest neighbors of a cine's frames can form separate cliques.
    """
    points = _normalize_with_mirror(features)
    correlation_by_pair: dict[tuple[int, int], float] = {}
    for leaf in _iter_tree_leaves(points[: len(features)]):
        leaf = np.sort(leaf)
        correlations = np.maximum(points[leaf] @ points[leaf].T, points[leaf] @ points[leaf + len(features)].T)
        correlations = np.tril(correlations, -1)
        nearest = np.argpartition(-correlations, min(_MAX_CANDIDATES, len(leaf)) - 1)[:, :_MAX_CANDIDATES]
        rows, ranks = np.nonzero(np.take_along_axis(correlations, nearest, 1) > _MIN_CORRELATION)
        columns = nearest[rows, ranks]
        pairs = zip(leaf[columns].tolist(), leaf[rows].tolist(), strict=True)
        correlation_by_pair.update(zip(pairs, correlations[rows, columns].tolist(), strict=True))
    ranked = sorted(correlation_by_pair, key=lambda pair: -correlation_by_pair[pair])
    return np.array(ranked, dtype=np.intp).reshape(-1, 2)


def _group_candidates(features: NDArray[np.float32]) -> Indices:
    groups = _group_by_correlation(features, _MIN_CORRELATION)
    for group in np.flatnonzero(np.bincount(groups) > _LARGE_GROUP_SIZE):
        # A large group shares a screen layout, not a patient, so regroup it with the layout subtracted.
        members = np.flatnonzero(groups == group)
        residuals = features[members] - np.median(features[members], axis=0)
        residual_groups = _group_by_correlation(residuals, _MIN_RESIDUAL_CORRELATION)
        # The nearly identical frames of a cine must stay together.
        cine_groups = _group_by_correlation(features[members], _MIN_CINE_CORRELATION)
        representatives = [np.unique(ids, return_index=True)[1][ids] for ids in (residual_groups, cine_groups)]
        subgroups = label_connected_components(
            len(members), [*range(len(members))] * 2, np.concatenate(representatives)
        )
        groups[members] = groups.max() + 1 + subgroups
    return groups


def label_connected_components(
    node_count: int, sources: Sequence[int] | Indices, targets: Sequence[int] | Indices
) -> Indices:
    """Return a component ID per node of the undirected graph with the edges (`sources[i]`, `targets[i]`)."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    adjacency = coo_array(
        (np.ones(len(sources), dtype=bool), tuple(np.array([sources, targets], dtype=np.intp))),
        shape=(node_count, node_count),
    )
    return np.asarray(connected_components(adjacency, directed=False)[1], dtype=np.intp)


def _group_by_correlation(features: NDArray[np.float32], threshold: float) -> Indices:
    """Single-linkage clustering by cosine similarity, which also compares horizontally flipped copies."""
    image_count = len(features)
    points = _normalize_with_mirror(features)
    sources: list[Indices] = []
    targets: list[Indices] = []
    for leaf in _iter_tree_leaves(points):
        block = points[leaf]
        rows, columns = np.nonzero(np.triu(block @ block.T > threshold, 1))
        if len(rows) > len(leaf):
            # Bound the edge count: an edge from each member to its component's first gives the same components.
            components = label_connected_components(len(leaf), rows, columns)
            _, first_indices, inverse = np.unique(components, return_index=True, return_inverse=True)
            rows = np.arange(len(leaf))
            columns = first_indices[inverse]
        sources.append(leaf[rows] % image_count)
        targets.append(leaf[columns] % image_count)
    return label_connected_components(image_count, np.concatenate(sources), np.concatenate(targets))


def _normalize_with_mirror(features: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return (2N, D) unit vectors: the features, and then their horizontal flips."""
    points = np.concatenate([features, features[:, :, ::-1]]).reshape(2 * len(features), -1)
    norms = np.linalg.norm(points, axis=1, keepdims=True)
    points /= np.where(norms > 0.5, norms, np.inf)  # a blank image matches nothing
    return points


def _iter_tree_leaves(points: NDArray[np.float32]) -> Iterator[Indices]:
    """Yield the leaves of `_TREE_COUNT` random projection trees, or all indices at once if there are few points."""
    if len(points) <= _LEAF_SIZE * _TREE_COUNT // 2:
        yield np.arange(len(points))
        return
    rng = np.random.default_rng(0)
    depth = int(np.ceil(np.log2(len(points) / _LEAF_SIZE)))
    for _ in range(_TREE_COUNT):
        nodes = [np.arange(len(points))]
        for projection in rng.standard_normal((depth, points.shape[1]), dtype=np.float32) @ points.T:
            nodes = [half for node in nodes for half in np.array_split(node[np.argsort(projection[node])], 2)]
        yield from nodes
