"""The probabilistic models behind the query strategies: classifier, kernel, density and reader abstention."""
