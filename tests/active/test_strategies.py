"""The contract of every strategy, followed by strategy-specific behavior."""

import numpy as np
import pytest

from mmdet_wsal.active.learner import Learner
from mmdet_wsal.active.pool import MAX_EXACT_SIZE, Pool
from mmdet_wsal.active.strategies import STRATEGIES
from mmdet_wsal.utils.errors import InputError

STRATEGY_NAMES = [*STRATEGIES, "paper-0.5"]
parametrize_strategies = pytest.mark.parametrize("name", STRATEGY_NAMES)


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def run_queries(learner, responses, query_count):
    queried_indices = []
    for _ in range(query_count):
        choice = learner.ask()
        assert np.isfinite(list(choice.terms.values())).all()
        learner.tell(choice.index, responses[choice.index])
        queried_indices.append(choice.index)
    return queried_indices


@parametrize_strategies
@pytest.mark.parametrize(
    ("features", "responses"),
    [
        pytest.param(sample_normal(12, 3), [0, 1, 2, None] * 3, id="mixed"),
        pytest.param(sample_normal(6, 3), [None] * 6, id="all abstentions"),
        pytest.param(sample_normal(6, 200), [1] * 6, id="one class, wide"),
        pytest.param(np.ones((6, 3)), [0, 1, None] * 2, id="identical"),
        pytest.param([[5]], [0], id="one instance"),
    ],
)
def test_learner_cold_start_queries_each_instance_once(name, features, responses):
    learner = Learner(Pool(features, classes=3, appearance=features), name)
    assert sorted(run_queries(learner, responses, len(responses))) == list(range(len(responses)))
    assert learner.ask() is None
    assert learner.predict(features).sum(1) == pytest.approx(1)


@parametrize_strategies
def test_learner_allowed_mask_limits_batch_and_terms_are_consistent(name):
    learner = Learner(Pool(sample_normal(30, 4)), name)
    allowed = np.arange(30) % 3 == 0
    learner.add_label(0, 1)
    learner.tell(3, None)
    batch = list(iter(lambda: learner.ask(allowed), None))
    assert sorted(choice.index for choice in batch) == list(range(6, 30, 3))
    assert len({tuple(choice.terms) for choice in batch}) == 1


@parametrize_strategies
def test_learner_same_seed_is_deterministic_and_scale_invariant(name):
    features = sample_normal(40, 4)
    responses = [0, 1, 1, None] * 10
    pool = Pool(features)

    def get_queried_indices(pool):
        learner = Learner(pool, name, seed=3)
        for index in range(8):
            learner.tell(index, responses[index])
        return run_queries(learner, responses, 6)

    assert get_queried_indices(pool) == get_queried_indices(pool) == get_queried_indices(Pool(1024 * features + 7))


@parametrize_strategies
def test_learner_pool_above_exact_size_returns_distinct_queries(name):
    features = sample_normal(MAX_EXACT_SIZE + 1, 3)
    responses = [None if y > 0.5 else int(x > 0) for x, y, _ in features]
    assert len(set(run_queries(Learner(Pool(features), name), responses, 4))) == 4


@pytest.mark.parametrize("name", [name for name in STRATEGY_NAMES if name != "random"])
def test_learner_clustered_pool_batch_covers_every_cluster(name):
    learner = Learner(Pool(np.repeat(np.eye(4), 10, axis=0) + sample_normal(40, 4) / 1000), name)
    assert {learner.ask().index // 10 for _ in range(4)} == {0, 1, 2, 3}


def count_abstentions(name, pool, labels, abstention_mask, query_count=40):
    learner = Learner(pool, name)
    responses = [None if abstains else label for abstains, label in zip(abstention_mask, labels, strict=True)]
    for index in range(40):
        learner.tell(index, responses[index])
    return abstention_mask[run_queries(learner, responses, query_count)].sum()


@pytest.mark.parametrize(("aware", "unaware"), [("paper", "ds"), ("muuk", "mu"), ("miuk", "mi")])
def test_diverse_density_model_abstention_region_halves_abstentions(aware, unaware):
    features = sample_normal(400, 3)
    case = Pool(features), (features[:, 0] > 0).astype(int), features[:, 1] > 0.3
    assert count_abstentions(aware, *case) < count_abstentions(unaware, *case) / 2


@pytest.mark.parametrize("name", ["variance", "coverage"])
def test_model_average_appearance_based_rule_halves_abstentions(name):
    features = sample_normal(400, 6)
    appearance = sample_normal(400, 3, seed=1)
    case = (features[:, 0] > 0).astype(int), appearance[:, 0] > 0.3
    assert (
        count_abstentions(name, Pool(features, appearance=appearance), *case)
        < count_abstentions(name, Pool(features), *case) / 2
    )


def test_model_average_random_abstentions_gives_constant_p_known():
    learner = Learner(Pool(sample_normal(400, 6), appearance=sample_normal(400, 9, seed=1)))
    for index, draw in enumerate(np.random.default_rng(2).random(200)):
        learner.tell(index, None if draw < 0.3 else 0)
    assert learner.state.p_known_model_average == pytest.approx(0.7, abs=0.1)


def test_p_known_reader_without_abstentions_is_one_regardless_of_other_readers():
    pool = Pool(sample_normal(30, 3))
    first = Learner(pool)
    second = Learner(pool)
    for index in range(10):
        first.tell(index, None if index % 2 else 1)
        second.tell(10 + index, 1)
    assert np.ptp(first.state.p_known_diverse_density) > 0
    assert (second.state.p_known_diverse_density == 1).all()
    assert (second.state.p_known_model_average == 1).all()
    assert second.ask(np.arange(30) == 1).index == 1


def test_pool_impossible_class_gets_zero_probability():
    learner = Learner(Pool(sample_normal(5, 2), classes=3, possible=np.tile([True, False, True], (5, 1))), "paper")
    assert learner.ask().terms["entropy"] == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Pool([1, 2]), "shape"),
        (lambda: Pool([[1], [np.nan]]), "row 1"),
        (lambda: Pool([[1], [2]], appearance=[[1]]), "appearance has 1 rows"),
        (lambda: Learner(Pool([[1]]), "best"), "not one of coverage"),
        (lambda: Learner(Pool([[1]]), "paper-2"), "from 0 to 1"),
        (lambda: Learner(Pool([[1]])).tell(0, 2), "label must be between 0 and 1; got 2"),
        (lambda: Learner(Pool([[1]])).tell(-1, 0), "index must be between 0 and 0; got -1"),
    ],
)
def test_pool_and_learner_invalid_input_raises(call, message):
    with pytest.raises(InputError, match=message):
        call()
