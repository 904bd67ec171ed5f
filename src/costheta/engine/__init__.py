"""The search engine: screen validated rows, score the candidates, and collect `Matches`."""
