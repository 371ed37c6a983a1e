"""Active learning: query strategies, pseudo-labeling by double prediction, and simulations.

`mmdet_wsal` exports `select_queries`. `learner.Learner` and `pool.Pool` work on any feature matrix. Equation numbers
refer to Zhang et al. unless stated otherwise; see docs/papers.md.
"""
