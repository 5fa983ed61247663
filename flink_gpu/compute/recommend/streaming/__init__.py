"""Training a recommender on a stream, whose ids come and go, and publishing its versions."""
