"""Learning curves of the strategies, with a simulated reader."""
