"""From a recipe's `data` section to each rank's micro-batches.

`sources.open_data` turns the section into datasets; `feed.Feed` deals them out, step by step.
"""
