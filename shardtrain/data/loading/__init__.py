"""Fetching and collating samples: in workers, from streams, and from users' own datasets."""
