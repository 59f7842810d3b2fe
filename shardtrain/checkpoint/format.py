"""Every name and key that a checkpoint stores. docs/checkpoint-format.md describes them for users.

To change one: write fixtures with the last release, raise `VERSION`, and add a step to `upgrades.py`.
"""

from typing import Any, NotRequired, TypedDict

VERSION = 3
DESCRIPTION_VERSION = 1

MANIFEST = "manifest.json"
INDEX = "index.json"
ASSETS = "assets"  # a Hugging Face config and tokenizer, so that an export needs no hub
DESCRIPTION = "shardtrain"  # a key in the metadata of exported safetensors files

# Sections of the index. A component may add one, as it may add a key to `values`, with no new version.
WEIGHT = "weight"
STATE = "state"  # a built-in optimizer's. Earlier releases stored a user's here too
USERS_STATE = "users-state"  # what a user's optimizer keeps for each parameter, by its path
USERS_SHARED = "users-shared"  # the rest of its `state_dict()` and attributes
TRAINING_WEIGHT = "training-weight"  # where `WEIGHT` has those after the optimizer's `eval()`
BUFFER = "buffer"  # what the ranks agreed on
OWN_BUFFER = "own-buffer"  # where a rank differed from that
EXTRA_STATE = "extra-state"  # from modules' `get_extra_state`
STREAM = "stream"  # where a stream that has `state_dict` stood, from each rank that has its own
EMA = "ema"  # the average of the trainable weights
CALLBACK_STATE = "callback-state"  # the first rank's, by each callback's name and its number among namesakes
OWN_WEIGHT = "own-weight"  # each DiLoCo replica's, between two syncs. `WEIGHT` has the shared ones
OUTER_MOMENTUM = "outer-momentum"
OUTER_RESIDUAL = "outer-residual"  # what compression has yet to send; its trees are those of `STATE`

# Keys of `values`.
LOSS_SCALE = "loss_scale"
BATCH_CUT = "batch_cut"
HEALTH = "health"
REPLICAS = "replicas"  # a list, with an entry for each of DiLoCo's
SYNC_COURSE = "sync_course"
RECENT_NORMS = "recent_norms"  # for `train.skip_spikes`: a list for each replica
SKIP_STEPS = "skip_steps"
BEST = "best"
CALLBACKS = "callbacks"
LEFT_OUT = "left_out"  # the keys of the identity that the recipe did not state
ORIGIN = "origin"  # what an export needs to know of the run's inputs
RUIN = "ruin"  # the first and the latest losses, the weights' first size, and the last good step
SOURCES = "sources"  # earlier releases' fingerprints of code and files, which are now in the identity


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


class StoredFile(TypedDict):
    size: int
    block_size: int
    sha256: list[str]  # of each block


class StoredProgress(TypedDict):
    step: int
    data_position: dict[str, Any]  # a stream's own, or where the order of samples last changed its batch size


class StoredAdapter(TypedDict):
    scale: float
    transposed: bool
    weight: NotRequired[str]  # without it, the layer's `base_layer.weight`


class StoredBase(TypedDict):
    """The files of the frozen weights under LoRA's adapters."""

    source: str
    folder: str
    sha256: str
    borrowed: dict[str, str]  # parameters that are not stored, and their names in the base


class StoredModel(TypedDict):
    shapes: dict[str, list[int]]
    aliases: dict[str, str]
    adapters: dict[str, StoredAdapter]
    base: StoredBase | None


class StoredDescription(TypedDict):
    format: int
    step: NotRequired[int]
    settings: dict[str, Any]  # by the recipe's dotted keys
    adapters: NotRequired[dict[str, StoredAdapter]]  # these three are for an adapter's file
    base: NotRequired[StoredBase | None]
    configs: NotRequired[dict[str, Any]]  # transformers', by the name of their file
    quantized: NotRequired[dict[str, list[Any]]]  # for an adapter's file, as in `StoredOrigin`


class StoredOrigin(TypedDict):
    dtype: str  # of most of the weights that the model started from, as a recipe names it
    keys: list[str] | None  # typical ones of their files
    data: list[str]  # the sources' names, without their folders
    peft_keys: dict[str, str]  # for a factory's peft model: the tensor behind each key of its adapter's file
    quantized: NotRequired[dict[str, list[Any]]]  # [kind, transposed] of each 4-bit weight, by its plain name


class StoredManifest(TypedDict):
    progress: StoredProgress
    values: dict[str, Any]
    identity: dict[str, Any]  # by the recipe's dotted keys, which are public too
    model: StoredModel
    trained: list[str]
    world_size: int
    unsaved: str | None
    files: dict[str, StoredFile]


class StoredHealth(TypedDict):
    empty_steps: int  # in which the loss counted nothing


class StoredBatchCut(TypedDict):
    micro_batch_size: int
    matters: bool  # the result depends on it
    per_sample: NotRequired[bool]  # dropout's masks are drawn for each sample
    by_length: NotRequired[bool]  # a step's samples are dealt to its passes by their length


class StoredBest(TypedDict):
    metric: str
    mode: str
    held_out: NotRequired[str]  # the fingerprint of the data that is scored
    step: int  # 0 until there is one
    value: float | None
    only_for_best: bool  # that step would have no checkpoint otherwise
    waited: int  # evaluations since
    evaluated: int  # the step of the last one that counted


class StoredCallbacks(TypedDict):
    evaluated: int  # the step of the last evaluation that they saw
    added: dict[str, float]  # to it


class StoredReplica(TypedDict):
    finite: bool  # its own weights
    loss_scale: dict[str, Any]  # as `LOSS_SCALE`


class StoredSyncCourse(TypedDict):
    failures: list[int]  # for each replica, the syncs that have left it out since it last was well
    ending: str | None  # why the next sync is to end the run


class StoredState(TypedDict):
    """The tree of a record in the section `STATE`."""

    own: dict[str, Any]
    group: dict[str, Any]
    shared: dict[str, Any]
    attributes: dict[str, Any]


class StoredTensor(TypedDict):
    dtype: str  # as safetensors names it
    shape: list[int]
    offset: int  # in bytes, from the holder's offset


class Record(TypedDict):
    """What is stored for a range of a flattened parameter."""

    name: str
    start: int | None  # None: the holder's shard × length
    length: int
    tree: Any  # see trees.py


class Table(TypedDict):
    """What a file holds of a section. Ranks that hold like ranges share one, which keeps the index small."""

    records: list[Record]
    tensors: dict[str, StoredTensor]


class Holder(TypedDict):
    rank: int
    shard: int  # its place inside its replica
    replica: int  # 0 unless the replicas' values differ
    table: int
    offset: int  # of the table's tensors in the rank's file


class StoredSection(TypedDict):
    tables: list[Table]
    holders: list[Holder]


StoredIndex = dict[str, StoredSection]
