"""From a recipe's `data` section to each rank's micro-batches.

`opening.open_data` turns the section into datasets; `feed.Feed` deals them out, step by step. They draw on:

    formats     what the files of each `data.format` mean
    preparing   what the formats share: finding files, reading rows, tokenizers and the cache
    order       which samples are in which step, and on which rank
    loading     fetching and collating them: workers, streams and users' own datasets
"""
