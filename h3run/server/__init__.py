"""`h3run serve`: a queue, an HTTP API and the studio. The model runs in another process, so this one has no torch."""
