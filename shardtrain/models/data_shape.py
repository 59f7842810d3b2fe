from shardtrain.hf.data_shape import DataShape as DataShape
