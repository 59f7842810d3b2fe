"""`backend.name: auto` and `batch.micro_batch_size: fit`: the quickest layout that fits.

`layouts` lists what the recipe leaves open. `speed` ranks those, and `search` takes the first whose peak
fits. `for_ranks` does that for a job, and `preview` for `check-config`.
"""
