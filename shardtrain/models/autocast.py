from shardtrain.ops.autocast import autocast_dtype, cast  # noqa: F401
