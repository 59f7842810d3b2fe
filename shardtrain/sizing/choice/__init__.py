"""`backend.name: auto` and `batch.micro_batch_size: fit`: the quickest layout that fits.

`layouts` lists what the recipe leaves open. `speed` ranks those, `peak` says what each would hold, and
`search` takes the first that fits. `for_ranks` does that for a job, and `preview` for `check-config`.
"""
