"""One interface to local paths and to URLs. fsspec is imported only when a URL is used.

`as_path` gives a `Path`, or a `RemotePath` with the same methods. The functions here take either.
"""

from shardtrain.storage.operations import (
    local_copy,
    move,
    path_or_file,
    read_range,
    remove_tree,
    staged,
    write_file,
)
from shardtrain.storage.path import RemotePath, as_path, is_remote
from shardtrain.storage.store import StoreError, concurrently
from shardtrain.storage.urls import is_url

__all__ = [
    "RemotePath",
    "StoreError",
    "as_path",
    "concurrently",
    "is_remote",
    "is_url",
    "local_copy",
    "move",
    "path_or_file",
    "read_range",
    "remove_tree",
    "staged",
    "write_file",
]
